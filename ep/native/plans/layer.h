// One of a model's custom nodes, and the way from a signature to its plan.
#pragma once

#include <atomic>
#include <memory>

#include "../description.h"
#include "book.h"
#include "plan.h"

namespace ort_triton {

// This thread's runs wait for the best plans, and settle the books that they use.
inline thread_local bool is_warming_up = false;

class Layer {
 public:
  Layer(const Op& op, Description description);
  ~Layer();

  const Description& description() const { return description_; }

  // May be called from several threads at once. The signature's context must be current.
  std::shared_ptr<const Plan> plan_for(const Signature& signature);

 private:
  std::shared_ptr<const Plan> from_bundle(Signature signature) const;
  std::shared_ptr<const Plan> from_python(const Signature& signature);
  Book::Choice best_for(const Signature& signature);
  Writer question_about(const Signature& signature) const;
  std::shared_ptr<const Plan> bound(const Book::Choice& choice, const Signature& signature,
                                    const CubinSource& cubins) const;

  const Bundle* const bundle_;
  const Description description_;
  const std::shared_ptr<Book> book_;
  std::atomic<bool> has_run_ = false;
};

}  // namespace ort_triton
