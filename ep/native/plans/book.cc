#include "book.h"

#include <algorithm>
#include <map>

namespace ort_triton {
namespace {

// Besides the settled ones. Only a planner that needs exact sizes makes so many.
constexpr size_t kMaxPlans = 1024;
// So many outlast the others, since without them a run would wait for a planner.
constexpr size_t kMaxGeneralPlans = 64;

// Layers with the same key have the same plans for the same signatures.
std::string key_of(const Description& layer) {
  const Interface& interface = layer.interface;
  Writer key;
  key.word(reinterpret_cast<intptr_t>(layer.session)).bytes(interface.computation);
  for (const TensorType& input : interface.inputs) key.word(input.element).array(input.sizes);
  return key.array(interface.is_constant).array(interface.output_elements).message();
}

}  // namespace

RangePlans read_plans(std::string_view list) {
  Reader in(list);
  return in.list([&] { return std::make_shared<const RangePlan>(in.bytes()); });
}

std::shared_ptr<Book> Book::of(const Description& layer) {
  // Leaked, since sessions can outlive statics.
  static std::mutex mutex;
  static auto& books = *new std::map<std::string, std::weak_ptr<Book>>;
  const std::lock_guard lock(mutex);
  const auto [place, is_new] = books.try_emplace(key_of(layer));
  std::shared_ptr<Book> book = place->second.lock();
  if (!book) {
    book.reset(new Book, [key = place->first](const Book* unused) {
      delete unused;
      const std::lock_guard lock(mutex);
      const auto found = books.find(key);
      if (found != books.end() && found->second.expired()) books.erase(found);
    });
    place->second = book;
  }
  return book;
}

void Book::add(const RangePlans& plans, bool are_loaded) {
  const std::lock_guard lock(mutex_);
  if (entries_.size() - settled_ >= kMaxPlans) {
    const auto first = entries_.begin() + settled_, last = entries_.end() - kMaxPlans / 2;
    const auto is_general = [](const Entry& entry) { return entry.plan->is_general(); };
    const auto end_of_general = std::stable_partition(first, last, is_general);
    entries_.erase(std::min(end_of_general, first + kMaxGeneralPlans), last);
  }
  for (const auto& plan : plans) entries_.push_back({plan, are_loaded});
}

void Book::remove(const RangePlan& plan) {
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (entries_[i].plan.get() != &plan) continue;
    entries_.erase(entries_.begin() + i);
    settled_ -= i < settled_;
    return;
  }
}

void Book::mark_loaded(const RangePlan& plan) {
  const std::lock_guard lock(mutex_);
  for (Entry& entry : entries_) entry.is_loaded |= entry.plan.get() == &plan;
}

void Book::settle() {
  const std::lock_guard lock(mutex_);
  settled_ = entries_.size();
}

Book::Choice Book::choose(const Signature& signature) const {
  const std::lock_guard lock(mutex_);
  const Entries first = entries_.begin(), last = entries_.end();
  if (settled_) {
    const Entries later = first + settled_;
    if (const Entry* best = best_of(first, later, signature)) return {best->plan, true, true};
    if (const Entry* near = nearest_of(first, later, signature, false)) {
      return {near->plan, false, true};
    }
    const auto is_valid = [&](const Entry& entry) {
      return entry.plan->fit(signature, Fit::kValid) != Fit::kNone;
    };
    const Entries found = std::find_if(later, last, is_valid);
    return {found == last ? nullptr : found->plan, false, true};
  }
  const Entry* const best = best_of(first, last, signature);
  if (best && best->is_loaded) return {best->plan, true, true};
  if (const Entry* near = nearest_of(first, last, signature, true)) return {near->plan};
  if (best) return {best->plan, true, true};
  const Entry* const near = nearest_of(first, last, signature, false);
  return {near ? near->plan : nullptr};
}

std::shared_ptr<const RangePlan> Book::best(const Signature& signature) const {
  const std::lock_guard lock(mutex_);
  const Entry* const best = best_of(entries_.begin(), entries_.end(), signature);
  return best ? best->plan : nullptr;
}

bool Book::has_general(const Signature& signature) const {
  const std::lock_guard lock(mutex_);
  return std::any_of(entries_.begin(), entries_.end(), [&](const Entry& entry) {
    return entry.plan->is_general() && entry.plan->fit(signature, Fit::kValid) != Fit::kNone;
  });
}

RangePlans Book::general_plans() const {
  const std::lock_guard lock(mutex_);
  RangePlans plans;
  for (const Entry& entry : entries_) {
    if (entry.plan->is_general()) plans.push_back(entry.plan);
  }
  return plans;
}

const Book::Entry* Book::best_of(Entries first, Entries last, const Signature& signature) {
  const Entries found = std::find_if(first, last, [&](const Entry& entry) {
    return entry.plan->fit(signature, Fit::kBest) == Fit::kBest;
  });
  return found == last ? nullptr : &*found;
}

const Book::Entry* Book::nearest_of(Entries first, Entries last, const Signature& signature,
                                    bool must_be_loaded) {
  // Guards cost more than distances, so they are tried from the nearest plan outwards.
  std::vector<std::pair<float, const Entry*>> candidates;
  for (; first != last; ++first) {
    const bool is_alike = first->plan->sample().size() == signature.size();
    if (is_alike && (first->is_loaded || !must_be_loaded)) {
      candidates.emplace_back(first->plan->distance(signature), &*first);
    }
  }
  std::sort(candidates.begin(), candidates.end());
  for (const auto& [distance, entry] : candidates) {
    if (entry->plan->fit(signature, Fit::kValid) != Fit::kNone) return entry;
  }
  return nullptr;
}

}  // namespace ort_triton
