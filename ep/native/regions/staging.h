// Runs a node that ORT placed on the CPU, by taking its tensors to the session's GPU and back.
//
// The CUDA provider gives up any node whose inputs are all small or on the host, as after an op
// that it has no kernel for. Which ops those are depends on ORT's version, so no rewriter can tell.
#pragma once

#include <cstdint>
#include <vector>

#include "../cuda/cuda_driver.h"
#include "../ort/ort_support.h"

namespace ort_triton {

size_t bytes_in(const ort::Value* tensor);

// Throws if no session can have a GPU. Whether a given one has is known only in a run.
void require_cuda_provider();

// Makes the GPU's context current while it lives.
class Staging {
 public:
  // Throws if the session has no GPU.
  explicit Staging(ort::KernelContext* context);
  ~Staging();

  int device() const { return device_; }
  cuda::Context cuda_context() const { return cuda_context_; }

  static cuda::Stream stream() { return cuda::stream_of_this_thread(); }

  // Each gives memory on the GPU, which lasts as this does.
  void* input(const ort::Value* tensor);
  void* output(const ort::Value* tensor);
  void* allocate(size_t bytes);

  // Returns once the outputs are on the host.
  void finish();

 private:
  struct Download {
    void *to, *from;
    size_t bytes;
  };

  ort::Owned<ort::Allocator> arena_;
  const int device_;
  const cuda::Context cuda_context_;
  const cuda::Current current_;
  std::vector<void*> allocated_;
  std::vector<Download> downloads_;
};

}  // namespace ort_triton
