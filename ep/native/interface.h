// The tensors of a node, as its model declares them or as one run gives them.
#pragma once

#include <cstdint>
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

using TensorTypes = std::vector<TensorType>;

struct Interface {
  std::string computation;  // The op and its attributes, to be compared and never read.
  TensorTypes inputs;
  std::vector<int64_t> is_constant;  // For each input.
  std::vector<int64_t> output_elements;
};

}  // namespace ort_triton
