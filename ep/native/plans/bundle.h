// The plans that `ort-triton compile` saved, which stand in for Python. ep/bundle/plans_file.py writes them.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "../cuda/cuda_driver.h"
#include "../interface.h"
#include "book.h"

namespace ort_triton {

class Bundle {
 public:
  // The plans of all the nodes that compute one thing, such as the layers of a transformer.
  struct Entry {
    std::string_view computation;
    std::vector<int64_t> is_constant;
    std::vector<int64_t> output_elements;
    RangePlans plans;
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

  std::shared_ptr<Book> book_for(const Interface& node) const;
  std::string cubin(std::string_view digest) const;

  // Takes in what the environment says of TF32. Throws if the signature's GPU cannot run the plans.
  void adapt(Signature& signature) const;

  // For a signature that no plan serves.
  std::string why_none(const Interface& node, const Signature& signature) const;

 private:
  void read(std::string_view payload, int64_t version);
  bool runs_on(const cuda::Gpu& gpu) const;
  std::string wrong_gpu(const cuda::Gpu& gpu) const;

  const std::string path_;
  const std::string content_;
  std::string_view ops_;
  std::string_view shapes_;  // Those of the model's inputs, in the user's words.
  cuda::Gpu gpu_;
  std::map<std::string_view, std::string_view> cubins_;  // By digest.
  std::vector<Entry> entries_;
  mutable std::atomic<int64_t> suitable_device_ = -1;
};

}  // namespace ort_triton
