// The tensors of a node, as its model declares them or as one run gives them.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

namespace ort_triton {

struct TensorType {
  int64_t element;             // As ONNX numbers them.
  std::vector<int64_t> sizes;  // Negative where a model leaves one open.

  bool operator<(const TensorType& other) const {
    return std::tie(element, sizes) < std::tie(other.element, other.sizes);
  }
};

// Of a tensor whose sizes are all known.
inline size_t bytes_of(int64_t element, const int64_t* sizes, size_t rank) {
  // A string has no size.
  constexpr uint8_t kBytes[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 8, 16, 2, 1, 1, 1, 1};
  size_t bytes = static_cast<size_t>(element) < sizeof kBytes ? kBytes[element] : 0;
  if (!bytes) throw std::runtime_error("a tensor of this type cannot be copied to the GPU");
  for (size_t i = 0; i < rank; ++i) {
    if (__builtin_mul_overflow(bytes, sizes[i], &bytes) || bytes >> 62) {
      throw std::runtime_error("a tensor is too large for any memory");
    }
  }
  return bytes;
}

using TensorTypes = std::vector<TensorType>;

// Everything about a run that a plan depends on. After these words come the element type, rank,
// sizes and alignment of each input, and then the alignment of each output.
using Signature = std::vector<int64_t>;
enum { kDeviceWord, kContextWord, kTf32Word, kFirstInputWord };

struct Interface {
  std::string computation;  // The op and its attributes, to be compared and never read.
  TensorTypes inputs;
  std::vector<int64_t> is_constant;  // For each input.
  std::vector<int64_t> output_elements;
};

}  // namespace ort_triton
