// A chain of launches as a CUDA graph.
//
// It is built node by node. Capturing a stream would make some calls of other threads fail.
#pragma once

#include <vector>

#include "cuda_driver.h"

namespace ort_triton::cuda {

// Also true if the driver will not say.
bool is_capturing(Stream stream);

// It belongs to the context that is current when it is made. Use it from one thread at a time.
class Graph {
 public:
  Graph();
  ~Graph();  // Launches that are in flight go on.
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  // First these,
  void append(const Launch& launch);
  void instantiate();

  // and then these. A replacement leaves alone the launches that were already made.
  void replace(size_t index, const Launch& launch);
  void launch(Stream stream) const;

 private:
  Context context_ = nullptr;
  unsigned long long context_id_ = 0;
  void* graph_ = nullptr;  // Its nodes name those of the executable one.
  void* executable_ = nullptr;
  std::vector<void*> nodes_;
};

}  // namespace ort_triton::cuda
