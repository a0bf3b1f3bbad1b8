// What the model says about a node, written for ep/nodes.py to read.
#pragma once

#include <string>
#include <vector>

#include "ort_abi.h"

namespace ort_triton {

// What runs an op's nodes.
enum class Executor { kCuda, kInterpreter, kNone };

// An op as Python registered it.
struct Op : ort::CustomOp {
  std::string domain;
  std::string name;
  std::string provider;
  Executor executor;
  std::vector<std::string> attribute_names;  // ORT cannot list a node's attributes.
};

struct Description {
  Description(const Op& op, const ort::KernelInfo* info);

  std::string subject;  // Names the node in errors.
  std::string message;
  size_t input_count = 0;
  size_t output_count = 0;
  const void* session = nullptr;  // The same for all nodes of one session.
};

}  // namespace ort_triton
