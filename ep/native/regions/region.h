// The layers that one ORT node stands for, and the values that pass between them.
//
// graph_rewrites/runtime/regions.py writes the nodes that hold several. Any other node of ours is a
// region of one.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "../description.h"
#include "../plans/layer.h"

namespace ort_triton {

constexpr char kRegionDomain[] = "ort_triton", kRegionOp[] = "FusedRegion";

// Values are numbered: the node's inputs, then its outputs, and then those that ORT never sees.
struct Region {
  struct Member {
    std::unique_ptr<Layer> layer;
    std::vector<size_t> inputs, outputs;
    std::vector<size_t> last_uses;  // The inner values that no later member needs.

    const std::string& subject() const { return layer->description().subject; }
  };

  // Throws if a member cannot run.
  using Check = void (*)(const Op& op, const Description& description);

  Region(const Op& op, const ort::KernelInfo* info, Check check);

  size_t outer_count() const { return input_count + output_count; }

  std::string subject;
  size_t input_count = 0, output_count = 0, value_count = 0;
  std::vector<Member> members;  // In the order in which they run.

  // For each input, its element type, rank and sizes if it is constant, and otherwise nothing.
  std::vector<std::vector<int64_t>> constant_types;
};

}  // namespace ort_triton
