#include "layer.h"

#include <algorithm>
#include <list>

#include "../host.h"
#include "bundle.h"
#include "wishes.h"

namespace ort_triton {
namespace {

// The layers that exist, in order of creation. Leaked, since sessions can outlive statics.
struct LiveLayers {
  std::mutex mutex;
  std::list<const Description*> descriptions;
}& live = *new LiveLayers;

// While there are any, runs wait for the best plans and tell Python of each signature.
std::atomic<int> observers{0};

std::shared_ptr<Book> book_for(const Op& op, const Description& layer) {
  if (op.bundle) return op.bundle->book_for(layer.interface);
  // A dry run widens types, and so makes layers look alike that are not.
  const bool is_shared = layer.session && op.executor != Executor::kInterpreter;
  return is_shared ? Book::of(layer) : std::make_shared<Book>();
}

}  // namespace

Layer::Layer(const Op& op, Description description)
    : bundle_(op.bundle),
      description_(std::move(description)),
      book_(book_for(op, description_)) {
  const std::lock_guard lock(live.mutex);
  live.descriptions.push_back(&description_);
}

Layer::~Layer() {
  const std::lock_guard lock(live.mutex);
  live.descriptions.erase(
      std::find(live.descriptions.begin(), live.descriptions.end(), &description_));
}

std::shared_ptr<const Plan> Layer::plan_for(const Signature& signature) {
  return bundle_ ? from_bundle(signature) : from_python(signature);
}

std::shared_ptr<const Plan> Layer::from_bundle(Signature signature) const {
  bundle_->adapt(signature);
  const Book::Choice choice = book_->choose(signature);
  if (!choice.plan) throw std::runtime_error(bundle_->why_none(description_.interface, signature));
  return bound(choice, signature, [&](std::string_view digest) { return bundle_->cubin(digest); });
}

std::shared_ptr<const Plan> Layer::from_python(const Signature& signature) {
  if (book_->open()) book_->add(read_plans(host::ask(host::kStoredPlans, question_about(signature))));
  if (observers) host::ask(host::kObserve, question_about(signature));
  // The first run has to wait anyway, and may have the only shape that there will be.
  const bool is_patient = !has_run_ || is_warming_up || observers;
  const bool is_interpreted = signature[kDeviceWord] < 0;
  for (;;) {
    Book::Choice choice = is_patient ? Book::Choice() : book_->choose(signature);
    if (!choice.plan || (is_interpreted && !choice.is_final)) choice = best_for(signature);
    try {
      std::shared_ptr<const Plan> plan = bound(choice, signature, host::cubin_of);
      book_->mark_loaded(*choice.plan);
      // The first wish has the general plan's kernels loaded before a new shape needs them.
      const bool prepares = !has_run_.exchange(true) && !is_interpreted && book_->has_general(signature);
      if (is_warming_up) book_->settle();
      if (!choice.is_final || prepares) wish(book_, description_, signature);
      return plan;
    } catch (const host::MissingKernel&) {
      book_->remove(*choice.plan);
    }
  }
}

// Also sees to it that the book has a general plan, if it has to ask.
Book::Choice Layer::best_for(const Signature& signature) {
  if (auto best = book_->best(signature)) return {std::move(best), true, true};
  Writer details = question_about(signature);
  details.word(reinterpret_cast<intptr_t>(description_.session));
  const RangePlans plans = read_plans(host::ask(host::kPlan, details.word(!book_->has_general(signature))));
  if (plans.empty() || plans[0]->fit(signature, Fit::kBest) != Fit::kBest) {
    throw std::runtime_error("the plan does not fit the shapes that it was made for");
  }
  book_->add(plans);
  return {plans[0], true, true};
}

Writer Layer::question_about(const Signature& signature) const {
  return Writer().bytes(description_.message).array(signature);
}

std::shared_ptr<const Plan> Layer::bound(const Book::Choice& choice, const Signature& signature,
                                         const CubinSource& cubins) const {
  const Interface& interface = description_.interface;
  auto plan = std::make_shared<const Plan>(choice.plan->message_for(signature),
                                           interface.inputs.size(), cubins, !choice.is_best);
  if (plan->output_shapes().size() != interface.output_elements.size()) {
    throw std::runtime_error("the plan and the node differ in their number of outputs");
  }
  return plan;
}

ORT_TRITON_EXPORT void ort_triton_warm_up(int is_on) {
  is_warming_up = is_on;
  ++plan_generation;
}

ORT_TRITON_EXPORT void ort_triton_observe(int more_observers) {
  observers += more_observers;
  ++plan_generation;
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
