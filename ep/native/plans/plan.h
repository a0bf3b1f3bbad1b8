// A plan ready to run: loaded kernels, and where each of their arguments comes from.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "../cuda/cuda_driver.h"

namespace ort_triton {

enum Source { kInput, kOutput, kScratch, kLiteral };

// The addresses of one run, indexed by Source and then by position.
using Buffers = std::array<void* const*, 3>;

inline std::atomic<int64_t> launch_count{0};

// Changes whenever a better plan becomes available in place of a provisional one.
inline std::atomic<uint64_t> plan_generation{0};

// For a message that has only the digests of its kernels.
using CubinSource = std::function<std::string(std::string_view digest)>;

class Plan {
 public:
  // Reads what ep/host/executable.py wrote, and loads its kernels into the current context.
  Plan(std::string_view message, size_t input_count, const CubinSource& cubins = {},
       bool is_provisional = false);

  const std::vector<std::vector<int64_t>>& output_shapes() const { return output_shapes_; }
  size_t scratch_bytes() const { return scratch_bytes_; }

  // Each output that may lie in the buffer of an input of its size, and that input.
  const std::vector<std::pair<size_t, size_t>>& in_place() const { return in_place_; }

  // Such a plan is valid and has the best one's output shapes, but other scratch and launches.
  bool is_provisional() const { return is_provisional_; }

  size_t size() const { return launches_.size(); }

  // The launch at `index`, on these buffers. Its parameters last until this thread binds another.
  cuda::Launch bind(size_t index, const Buffers& buffers) const;

  void launch(const Buffers& buffers, cuda::Stream stream) const;

 private:
  void interpret(size_t index, const Buffers& buffers) const;

  struct Argument {
    int64_t source;
    int64_t index;
    int64_t value;  // A literal's bits, or an offset into the buffer in bytes.
  };

  struct Map {
    size_t argument;  // The address that it replaces.
    cuda::MapLayout layout;
  };

  struct Launch {
    cuda::Function function;  // Null for the interpreter,
    std::string digest;       // which knows the kernel by this.
    cuda::LaunchShape shape;
    std::vector<Argument> arguments;
    std::vector<Map> maps;
  };

  std::vector<std::vector<int64_t>> output_shapes_;
  size_t scratch_bytes_;
  bool is_provisional_;
  std::vector<Launch> launches_;
  std::vector<std::pair<size_t, size_t>> in_place_;
};

}  // namespace ort_triton
