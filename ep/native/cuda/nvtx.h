// NVTX ranges, by which Nsight Systems and Nsight Compute tell which node launched a kernel.
#pragma once

#include <string>

namespace ort_triton::nvtx {

bool is_profiled();

// Open on this thread while it lives. Without a profiler it does nothing.
class Range {
 public:
  explicit Range(const std::string& name);
  ~Range();
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
};

}  // namespace ort_triton::nvtx
