#include "wishes.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <thread>
#include <utility>

#include "../host.h"

namespace ort_triton {
namespace {

// For each book, the latest. One that is dropped comes again if its shape does.
constexpr size_t kMaxSignatures = 64;
// So that the other layers of a run, and the next few runs, can make their wishes too.
constexpr std::chrono::milliseconds kGathering(20);

struct Wishes {
  std::string description;
  size_t input_count;
  std::deque<Signature> signatures;
};

using WishesByBook = std::map<std::weak_ptr<Book>, Wishes, std::owner_less<>>;

// Leaked, since the thread that waits here can outlive statics.
struct Pending {
  std::mutex mutex;
  std::condition_variable arrived;
  WishesByBook wishes;
  bool is_over = false;
}& pending = *new Pending;

// Those that Python is working on. Only its thread uses them.
auto& taken = *new std::vector<std::pair<std::weak_ptr<Book>, Wishes>>;

// Loads the plan's kernels, which would hold a run up. False if they cannot be.
bool load(const RangePlan& plan, const Signature& signature, const Wishes& wishes) {
  try {
    const cuda::Current current(reinterpret_cast<cuda::Context>(wishes.signatures[0][kContextWord]));
    Plan(plan.message_for(signature), wishes.input_count, host::cubin_of);
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

// The same for a plan of the book, which loses it in that case.
bool load(Book& book, const RangePlan& plan, const Signature& signature, const Wishes& wishes) {
  const bool is_loaded = load(plan, signature, wishes);
  is_loaded ? book.mark_loaded(plan) : book.remove(plan);
  return is_loaded;
}

// Whether the book has the plan already.
bool grant(Book& book, const Signature& signature, const Wishes& wishes) {
  const std::shared_ptr<const RangePlan> best = book.best(signature);
  return best && load(book, *best, signature, wishes);
}

}  // namespace

void wish(const std::shared_ptr<Book>& book, const Description& layer, const Signature& signature) {
  const std::lock_guard lock(pending.mutex);
  if (pending.wishes.empty()) pending.arrived.notify_one();
  const auto [place, is_new] = pending.wishes.try_emplace(book);
  if (is_new) place->second = {layer.message, layer.interface.inputs.size(), {}};
  std::deque<Signature>& signatures = place->second.signatures;
  if (std::find(signatures.begin(), signatures.end(), signature) != signatures.end()) return;
  signatures.push_front(signature);
  if (signatures.size() > kMaxSignatures) signatures.pop_back();
}

// Waits for wishes that need a new plan. Returns each book's description and signatures, or
// nothing once the wishes are over.
ORT_TRITON_EXPORT const char* ort_triton_await_wishes(size_t* size) {
  cuda::ignore_captures();
  for (taken.clear(); taken.empty();) {
    std::unique_lock lock(pending.mutex);
    pending.arrived.wait(lock, [] { return pending.is_over || !pending.wishes.empty(); });
    if (pending.is_over) break;
    lock.unlock();
    std::this_thread::sleep_for(kGathering);
    lock.lock();
    const WishesByBook all = std::exchange(pending.wishes, {});
    lock.unlock();

    bool any_granted = false;
    for (const auto& [owner, wishes] : all) {
      const std::shared_ptr<Book> book = owner.lock();
      if (!book) continue;
      for (const auto& plan : book->general_plans()) load(*book, *plan, plan->sample(), wishes);
      Wishes left{wishes.description, wishes.input_count, {}};
      for (size_t i = 0; i < wishes.signatures.size(); ++i) {
        const bool is_granted = grant(*book, wishes.signatures[i], wishes);
        if (!is_granted) left.signatures.push_back(wishes.signatures[i]);
        any_granted |= is_granted;
      }
      if (!left.signatures.empty()) taken.emplace_back(owner, std::move(left));
    }
    plan_generation += any_granted;
  }

  thread_local Writer out;
  out = {};
  for (const auto& [owner, wishes] : taken) {
    Writer signatures;
    for (const Signature& signature : wishes.signatures) signatures.array(signature);
    out.bytes(wishes.description).array(wishes.signatures[0]).bytes(signatures.message());
  }
  *size = out.message().size();
  return out.message().data();
}

// Takes a list of plans for the book at this place in the last answer.
ORT_TRITON_EXPORT const char* ort_triton_grant(size_t index, const char* list, size_t size) {
  return error_of([&] {
    const std::shared_ptr<Book> book = taken[index].first.lock();
    for (const std::shared_ptr<const RangePlan>& plan : read_plans({list, size})) {
      // One that is not the best for its own sample would be wished for again and again.
      const bool is_best = plan->fit(plan->sample(), Fit::kBest) == Fit::kBest;
      if (!book || !is_best || !load(*plan, plan->sample(), taken[index].second)) continue;
      book->add({plan}, true);
      ++plan_generation;
    }
  });
}

// Each provisional plan is wished away again when it next runs.
ORT_TRITON_EXPORT void ort_triton_renew_wishes() { ++plan_generation; }

ORT_TRITON_EXPORT void ort_triton_end_wishes() {
  const std::lock_guard lock(pending.mutex);
  pending.is_over = true;
  pending.arrived.notify_one();
}

}  // namespace ort_triton
