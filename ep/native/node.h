// One node of a session: asks for a plan once for each input signature, and then only launches.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "description.h"
#include "ort_support.h"
#include "plan.h"

namespace ort_triton {

class Node {
 public:
  Node(const Op& op, const ort::KernelInfo* info, Description description);
  ~Node();

  const std::string& subject() const { return description_.subject; }

  // May be called from several threads at once.
  void compute(ort::KernelContext* context);

 private:
  // Everything about a run that a plan depends on. ep/host/nodes.py has the layout.
  using Signature = std::vector<int64_t>;

  struct Entry {
    std::shared_ptr<const Plan> plan;
    uint64_t last_use;
  };

  std::shared_ptr<const Plan> plan_for(const Signature& signature);
  std::string ask_python(const Signature& signature) const;
  std::string look_up(const Signature& signature) const;

  const Executor executor_;
  const Bundle* const bundle_;
  const Description description_;
  const ort::Owned<ort::Allocator> arena_;
  std::mutex mutex_;
  std::map<Signature, Entry> plans_;
  uint64_t uses_ = 0;
};

}  // namespace ort_triton
