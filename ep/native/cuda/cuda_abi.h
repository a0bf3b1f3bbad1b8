// The CUDA driver's constants and structs for launches and graphs, so that no header is needed.
// tests/ep/native/test_cuda_abi.py checks them, and the functions that take them, against cuda.h.
#pragma once

#include <array>

namespace ort_triton::cuda {

constexpr int kMaxDynamicSharedBytes = 8;
constexpr int kProgrammaticStreamSerialization = 6;
constexpr int kPromoteTo128Bytes = 2;
constexpr int kNotCapturing = 0;
constexpr int kRelaxedCapture = 2;
constexpr unsigned char kProgrammaticPort = 1;
constexpr unsigned char kProgrammaticDependency = 1;

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct KernelNodeParameters {
  void* function;
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  void** parameters;
  void *extra, *kernel, *context;
};

struct EdgeData {
  unsigned char from_port, to_port, type, reserved[5];
};

}  // namespace ort_triton::cuda
