// The plans that identical layers of a session share, and the choice among them.
//
// A signature gets the best plan for it, if that is here and its kernels are loaded. Otherwise the
// nearest valid one serves, and the best is wished for (wishes.h).
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "../description.h"
#include "plan.h"
#include "range_plan.h"

namespace ort_triton {

using RangePlans = std::vector<std::shared_ptr<const RangePlan>>;

// A list of messages.
RangePlans read_plans(std::string_view list);

class Book {
 public:
  struct Choice {
    std::shared_ptr<const RangePlan> plan;  // Null if none is valid.
    bool is_best = false;
    bool is_final = false;  // No other will be chosen, unless the book is settled anew.
  };

  // The one that the layers like this have, or else an empty one.
  static std::shared_ptr<Book> of(const Description& layer);

  // Returns true just once.
  bool open() { return !is_open_.exchange(true); }

  void add(const RangePlans& plans, bool are_loaded = false);
  void remove(const RangePlan& plan);
  void mark_loaded(const RangePlan& plan);

  // From now on the plans that are here serve all that they can, so that results repeat.
  void settle();

  Choice choose(const Signature& signature) const;
  std::shared_ptr<const RangePlan> best(const Signature& signature) const;
  bool has_general(const Signature& signature) const;
  RangePlans general_plans() const;

 private:
  struct Entry {
    std::shared_ptr<const RangePlan> plan;
    bool is_loaded;
  };
  using Entries = std::vector<Entry>::const_iterator;

  static const Entry* best_of(Entries first, Entries last, const Signature& signature);
  static const Entry* nearest_of(Entries first, Entries last, const Signature& signature,
                                 bool must_be_loaded);

  std::atomic<bool> is_open_ = false;
  mutable std::mutex mutex_;
  std::vector<Entry> entries_;  // In the order in which they came.
  size_t settled_ = 0;          // So many of them, or 0 if it is not settled.
};

}  // namespace ort_triton
