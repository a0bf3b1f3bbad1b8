// The plans that `ort-triton compile` saved, which stand in for Python. ep/bundle/plans_file.py writes them.
#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "cuda_driver.h"
#include "interface.h"

namespace ort_triton {

class Bundle {
 public:
  // The plans of all the nodes that compute one thing, such as the layers of a transformer.
  struct Entry {
    using Pieces = std::vector<std::string_view>;  // Joined, they are a Plan's message.

    std::string_view computation;
    std::vector<int64_t> is_constant;
    std::vector<int64_t> output_elements;
    std::map<TensorTypes, std::array<Pieces, 2>> plans;  // Without TF32, and with it.
  };

  // Throws unless `content` is whole and of our version. Errors call the file `path`.
  Bundle(std::string path, std::string content);
  Bundle(const Bundle&) = delete;
  Bundle& operator=(const Bundle&) = delete;

  // The bundle in this library's own folder, as it is now. It is kept for good, like the ops.
  static const Bundle& beside_library();

  std::string_view ops() const { return ops_; }
  const std::vector<Entry>& entries() const { return entries_; }

  // Throws if the node is another model's, or if no GPU here can run it.
  void check(const Interface& node) const;

  // The message of a Plan, for aligned tensors.
  std::string plan(const Interface& node, const TensorTypes& inputs, int device, bool tf32) const;

 private:
  void read(std::string_view payload);
  bool runs_on(const cuda::Gpu& gpu) const;
  std::string wrong_gpu(const cuda::Gpu& gpu) const;
  std::string wrong_shapes(const Interface& node, const TensorTypes& inputs) const;

  const std::string path_;
  const std::string content_;
  std::string_view ops_;
  std::string_view shapes_;  // Those of the model's inputs, in the user's words.
  cuda::Gpu gpu_;
  std::vector<Entry> entries_;
};

}  // namespace ort_triton
