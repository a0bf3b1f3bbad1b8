// A plan for a range of sizes: the message of one Plan, and formulas for the words that vary.
//
// ep/host/range_plans.py writes it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "../interface.h"
#include "formulas.h"

namespace ort_triton {

class RangePlan {
 public:
  explicit RangePlan(std::string_view message);

  // One that serves only `sample`. Joined, the `pieces` are its message, and they must outlive it.
  RangePlan(Signature sample, std::vector<std::string_view> pieces);

  // It is the best for no signature, and valid for as many as can be.
  bool is_general() const { return is_general_; }

  // The signature that it was made for.
  const Signature& sample() const { return sample_; }

  // kNone if the fit is below `least`.
  Fit fit(const Signature& signature, Fit least) const;

  // How many doublings part a signature that fits from the sample, over all open sizes.
  float distance(const Signature& signature) const;

  // The message of the Plan for a signature that fits.
  std::string message_for(const Signature& signature) const;

 private:
  struct Patch {
    size_t offset;  // In the message.
    size_t result;
  };

  bool is_general_ = false;
  Signature sample_;
  std::vector<size_t> open_;  // The words that may differ from the sample's, in order.
  Formulas formulas_;
  std::vector<Patch> patches_;
  std::string message_;
  std::vector<std::string_view> pieces_;  // They follow `message_`.
};

}  // namespace ort_triton
