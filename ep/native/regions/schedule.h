// How a region runs on inputs of given shapes: each member's plan, and where its tensors lie.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "../plans/layer.h"
#include "../plans/plan.h"
#include "region.h"

namespace ort_triton {

// Everything about a run that a schedule depends on: the device, its context and `use_tf32`; the
// type, rank and sizes of each input that is not constant; and the values that are not aligned.
using Situation = std::vector<int64_t>;

// Those of one run: a region's inputs, its outputs, and then the workspace.
using Addresses = std::vector<void*>;

class Schedule {
 public:
  // `region` must outlive it, and the situation's context must be current.
  Schedule(const Region& region, const Situation& situation);

  const std::vector<int64_t>& output_shape(size_t index) const { return *output_shapes_[index]; }

  // Whether the launches are right if this input and this output are one buffer, as a cache is.
  bool may_share(size_t input, size_t output) const { return sharers_[input] == output; }

  // One block holds the inner values and all scratch memory.
  size_t workspace_bytes() const { return workspace_bytes_; }
  size_t launch_count() const { return launch_count_; }

  bool is_outdated() const {
    return is_warming_up || (is_provisional_ && generation_ != plan_generation);
  }

  // There is a step for each member.
  size_t size() const { return steps_.size(); }
  const Plan& plan(size_t step) const { return *steps_[step].plan; }
  bool has_moved(size_t step, const Addresses& before, const Addresses& now) const;

  // They point into `storage`.
  Buffers buffers(size_t step, const Addresses& addresses, std::vector<void*>& storage) const;

  void launch(const Addresses& addresses, cuda::Stream stream) const;

 private:
  struct Place {
    size_t base;  // Among the addresses.
    size_t offset;
  };

  struct Step {
    std::shared_ptr<const Plan> plan;
    size_t first, end;  // Its places: those of its inputs, its outputs and its scratch.
  };

  const Region& region_;
  const uint64_t generation_ = plan_generation;
  std::vector<Step> steps_;
  std::vector<Place> places_;
  std::vector<const std::vector<int64_t>*> output_shapes_;
  std::vector<std::optional<size_t>> sharers_;  // For each input.
  size_t workspace_bytes_ = 0, launch_count_ = 0;
  bool is_provisional_ = false;
};

}  // namespace ort_triton
