// Lays tensors out in one block, so that those whose lives do not overlap share their bytes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <stdexcept>
#include <vector>

namespace ort_triton {

class Workspace {
 public:
  struct Span {
    size_t offset = 0, bytes = 0;

    size_t end() const { return offset + bytes; }
  };

  static constexpr size_t kAlignment = 256;

  size_t peak() const { return peak_; }

  // From the smallest hole that fits, or else from the top.
  Span take(size_t bytes) {
    if (bytes == 0) return {};
    bytes = (bytes + kAlignment - 1) / kAlignment * kAlignment;
    auto best = holes_.end();
    for (auto hole = holes_.begin(); hole != holes_.end(); ++hole) {
      if (hole->bytes >= bytes && (best == holes_.end() || hole->bytes < best->bytes)) best = hole;
    }
    if (best == holes_.end()) {
      const Span taken{top_, bytes};
      if (taken.end() < top_) throw std::runtime_error("its tensors are too large for any memory");
      peak_ = std::max(peak_, top_ = taken.end());
      return taken;
    }
    const Span taken{best->offset, bytes};
    *best = {taken.end(), best->bytes - bytes};
    if (best->bytes == 0) holes_.erase(best);
    return taken;
  }

  void give_back(Span span) {
    if (span.bytes == 0) return;
    const auto is_before = [&](const Span& hole) { return hole.offset < span.offset; };
    auto next = std::partition_point(holes_.begin(), holes_.end(), is_before);
    if (next != holes_.end() && next->offset == span.end()) {
      span.bytes += next->bytes;
      next = holes_.erase(next);
    }
    if (next != holes_.begin() && next[-1].end() == span.offset) {
      span = {next[-1].offset, next[-1].bytes + span.bytes};
      next = holes_.erase(next - 1);
    }
    if (span.end() == top_) {
      top_ = span.offset;
    } else {
      holes_.insert(next, span);
    }
  }

 private:
  std::vector<Span> holes_;  // In order. None touches another, or the top.
  size_t top_ = 0, peak_ = 0;
};

}  // namespace ort_triton
