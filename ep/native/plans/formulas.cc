#include "formulas.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace ort_triton {
namespace {

// The first two take a number, the next two a result and a Relation, and the rest two results.
enum Opcode {
  kConstant, kWord, kRequire, kPrefer,
  kAdd, kMultiply, kQuotient, kRemainder, kMin, kMax, kAnd, kOr, kScaled, kOpcodeCount
};
enum Relation { kZero, kNotZero, kNotNegative };

thread_local std::vector<int64_t> registers;

bool holds(int64_t value, int64_t relation) {
  return relation == kZero ? value == 0 : relation == kNotZero ? value != 0 : value >= 0;
}

// As Python computes it. False where that fails, or needs more than 64 bits.
bool apply(int64_t opcode, int64_t left, int64_t right, int64_t* result) {
  switch (opcode) {
    case kAdd:
      return !__builtin_add_overflow(left, right, result);
    case kMultiply:
      return !__builtin_mul_overflow(left, right, result);
    case kQuotient:
    case kRemainder: {
      if (right == 0 || left == std::numeric_limits<int64_t>::min()) return false;
      const bool was_rounded_up = left % right != 0 && (left < 0) != (right < 0);
      *result = opcode == kQuotient ? left / right - was_rounded_up
                                    : left % right + was_rounded_up * right;
      return true;
    }
    case kScaled: {
      float scale;
      std::memcpy(&scale, &right, sizeof scale);
      const float scaled = static_cast<float>(left) * scale;
      if (!(std::abs(scaled) < 0x1p62f)) return false;
      *result = static_cast<int64_t>(scaled);
      return true;
    }
    default:
      *result = opcode == kMin   ? std::min(left, right)
                : opcode == kMax ? std::max(left, right)
                : opcode == kAnd ? left & right
                                 : left | right;
      return true;
  }
}

}  // namespace

Formulas::Formulas(Reader& in, size_t signature_size)
    : instructions_(in.list([&] { return Instruction{in.word(), in.word(), in.word()}; })) {
  for (size_t i = 0; i < instructions_.size(); ++i) {
    const auto& [opcode, left, right] = instructions_[i];
    const auto is_below = [](int64_t index, size_t end) { return static_cast<size_t>(index) < end; };
    const bool is_valid = opcode == kConstant || (is_below(opcode, kOpcodeCount) &&
                                                  is_below(left, opcode == kWord ? signature_size : i) &&
                                                  (opcode < kAdd || is_below(right, i)));
    if (!is_valid) throw std::runtime_error("the plan has an invalid formula");
    if (opcode == kRequire || opcode == kPrefer) guarded_ = i + 1;
  }
}

Fit Formulas::fit(const Signature& signature, Fit least) const {
  return run(signature, guarded_, least);
}

const std::vector<int64_t>& Formulas::results(const Signature& signature) const {
  if (run(signature, size(), Fit::kValid) == Fit::kNone) {
    throw std::runtime_error("its sizes are too large to count in 64 bits");
  }
  return registers;
}

Fit Formulas::run(const Signature& signature, size_t count, Fit least) const {
  if (registers.size() < count) registers.resize(count);
  int64_t* const results = registers.data();
  Fit fit = Fit::kBest;
  for (size_t i = 0; i < count; ++i) {
    const auto& [opcode, left, right] = instructions_[i];
    if (opcode >= kAdd) {
      if (!apply(opcode, results[left], results[right], &results[i])) return Fit::kNone;
    } else if (opcode <= kWord) {
      results[i] = opcode == kConstant ? left : signature[left];
    } else if (!holds(results[left], right)) {
      if (opcode == kRequire || least == Fit::kBest) return Fit::kNone;
      fit = Fit::kValid;
    }
  }
  return fit;
}

}  // namespace ort_triton
