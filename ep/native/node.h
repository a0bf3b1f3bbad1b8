// One node of a session: asks for a plan once for each input signature, and then only launches.
#pragma once

#include "layer.h"
#include "ort_support.h"

namespace ort_triton {

class Node {
 public:
  Node(const Op& op, const ort::KernelInfo* info, Description description);

  const std::string& subject() const { return layer_.description().subject; }

  // May be called from several threads at once.
  void compute(ort::KernelContext* context);

 private:
  const Executor executor_;
  Layer layer_;
  const ort::Owned<ort::Allocator> arena_;
};

}  // namespace ort_triton
