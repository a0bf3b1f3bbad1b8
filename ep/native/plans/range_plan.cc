#include "range_plan.h"

#include <algorithm>
#include <cmath>

#include "../host.h"

namespace ort_triton {

RangePlan::RangePlan(std::string_view message) {
  Reader in(message);
  const auto index = [&] { return static_cast<size_t>(in.word()); };
  is_general_ = in.word() != 0;
  sample_ = in.list([&] { return in.word(); });
  open_ = in.list(index);
  formulas_ = Formulas(in, sample_.size());
  patches_ = in.list([&] { return Patch{index(), index()}; });
  message_ = in.bytes();

  const auto is_word = [&](size_t position) { return position < sample_.size(); };
  const auto is_inside = [&](const Patch& patch) {
    return patch.result < formulas_.size() && patch.offset < message_.size() &&
           message_.size() - patch.offset >= sizeof(int64_t);
  };
  if (std::any_of(sample_.begin(), sample_.end(), [](int64_t word) { return word < 0; }) ||
      !std::all_of(open_.begin(), open_.end(), is_word) ||
      !std::all_of(patches_.begin(), patches_.end(), is_inside)) {
    throw std::runtime_error("the plan refers to a size that it does not have");
  }
}

RangePlan::RangePlan(Signature sample, std::vector<std::string_view> pieces)
    : sample_(std::move(sample)), pieces_(std::move(pieces)) {}

Fit RangePlan::fit(const Signature& signature, Fit least) const {
  if (signature.size() != sample_.size() || (is_general_ && least == Fit::kBest)) return Fit::kNone;
  auto open = open_.begin();
  for (size_t i = kTf32Word; i < signature.size(); ++i) {
    if (open != open_.end() && *open == i) {
      ++open;
    } else if (signature[i] != sample_[i]) {
      return Fit::kNone;
    }
  }
  return std::min(formulas_.fit(signature, least), is_general_ ? Fit::kValid : Fit::kBest);
}

float RangePlan::distance(const Signature& signature) const {
  float ratio = 1;
  for (const size_t i : open_) {
    const auto [low, high] = std::minmax(signature[i], sample_[i]);
    ratio *= (static_cast<float>(high) + 1) / (static_cast<float>(low) + 1);
  }
  return std::log2(ratio);
}

std::string RangePlan::message_for(const Signature& signature) const {
  std::string message = message_;
  const std::vector<int64_t>& results = formulas_.results(signature);
  for (const auto& [offset, result] : patches_) {
    std::memcpy(&message[offset], &results[result], sizeof(int64_t));
  }
  for (const std::string_view piece : pieces_) message += piece;
  return message;
}

// The best fit of any of a list of plans, or -1 if one of them cannot be read.
ORT_TRITON_EXPORT int ort_triton_fit(const char* plans, size_t size, const int64_t* signature,
                                     size_t words) {
  try {
    Reader in({plans, size});
    Fit best = Fit::kNone;
    for (const std::string_view message : in.list([&] { return in.bytes(); })) {
      best = std::max(best, RangePlan(message).fit({signature, signature + words}, Fit::kValid));
    }
    return static_cast<int>(best);
  } catch (const std::exception&) {
    return -1;
  }
}

}  // namespace ort_triton
