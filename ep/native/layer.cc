#include "layer.h"

#include <algorithm>
#include <list>

#include "bundle.h"
#include "host.h"

namespace ort_triton {
namespace {

constexpr size_t kMaxPlansPerLayer = 1024;

// The layers that exist, in order of creation. Leaked, since sessions can outlive statics.
struct LiveLayers {
  std::mutex mutex;
  std::list<const Description*> descriptions;
}& live = *new LiveLayers;

}  // namespace

Layer::Layer(const Op& op, Description description)
    : bundle_(op.bundle), description_(std::move(description)) {
  const std::lock_guard lock(live.mutex);
  live.descriptions.push_back(&description_);
}

Layer::~Layer() {
  const std::lock_guard lock(live.mutex);
  live.descriptions.erase(
      std::find(live.descriptions.begin(), live.descriptions.end(), &description_));
}

std::shared_ptr<const Plan> Layer::plan_for(const Signature& signature) {
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = plans_.find(signature); found != plans_.end()) {
      found->second.last_use = ++uses_;
      return found->second.plan;
    }
  }
  const std::string message = bundle_ ? look_up(signature) : ask_python(signature);
  const auto plan = std::make_shared<const Plan>(message, description_.interface.inputs.size());
  if (plan->output_shapes().size() != description_.interface.output_elements.size()) {
    throw std::runtime_error("the plan and the node differ in their number of outputs");
  }

  const std::lock_guard lock(mutex_);
  if (plans_.size() >= kMaxPlansPerLayer) {
    plans_.erase(std::min_element(plans_.begin(), plans_.end(), [](auto& left, auto& right) {
      return left.second.last_use < right.second.last_use;
    }));
  }
  plans_[signature] = {plan, ++uses_};
  return plan;
}

std::string Layer::ask_python(const Signature& signature) const {
  Writer details;
  details.bytes(description_.message).array(signature);
  details.word(reinterpret_cast<intptr_t>(description_.session));
  return host::ask(host::kPlan, details);
}

std::string Layer::look_up(const Signature& signature) const {
  const Interface& interface = description_.interface;
  auto word = signature.begin() + 3;
  const auto require_aligned = [&](const char* role, size_t index) {
    if (*word++) return;
    throw std::runtime_error(role + std::to_string(index) +
                             " does not start at a multiple of 16 bytes, which a bundle's kernels "
                             "need: bind memory that does");
  };
  TensorTypes inputs;
  for (size_t i = 0; i < interface.inputs.size(); ++i) {
    const int64_t element = *word++, rank = *word++;
    inputs.push_back({element, {word, word + rank}});
    word += rank;
    require_aligned("input ", i);
  }
  for (size_t i = 0; i < interface.output_elements.size(); ++i) require_aligned("output ", i);
  return bundle_->plan(interface, inputs, static_cast<int>(signature[0]), signature[2]);
}

// Lets Python compile a session's kernels together, when the first of them turns out to be needed.
ORT_TRITON_EXPORT const char* ort_triton_describe_session(const void* session, size_t* size) {
  thread_local std::string message;
  const std::lock_guard lock(live.mutex);
  Writer out;
  for (const Description* description : live.descriptions) {
    if (description->session == session) out.bytes(description->message);
  }
  message = out.message();
  *size = message.size();
  return message.data();
}

}  // namespace ort_triton
