// One of a model's custom nodes, and its plans: one for each input signature.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "description.h"
#include "plan.h"

namespace ort_triton {

// Everything about a run that a plan depends on. ep/host/nodes.py has the layout.
using Signature = std::vector<int64_t>;

class Layer {
 public:
  Layer(const Op& op, Description description);
  ~Layer();

  const Description& description() const { return description_; }

  // May be called from several threads at once. The signature's context must be current.
  std::shared_ptr<const Plan> plan_for(const Signature& signature);

 private:
  struct Entry {
    std::shared_ptr<const Plan> plan;
    uint64_t last_use;
  };

  std::string ask_python(const Signature& signature) const;
  std::string look_up(const Signature& signature) const;

  const Bundle* const bundle_;
  const Description description_;
  std::mutex mutex_;
  std::map<Signature, Entry> plans_;
  uint64_t uses_ = 0;
};

}  // namespace ort_triton
