// Arithmetic on a signature's sizes, and the guards that they must pass. ep/host/formulas.py writes it.
#pragma once

#include <cstdint>
#include <vector>

#include "../interface.h"
#include "../wire.h"

namespace ort_triton {

enum class Fit { kNone, kValid, kBest };

class Formulas {
 public:
  Formulas() = default;
  Formulas(Reader& in, size_t signature_size);

  // Gives up at the first guard that shows the fit to be below `least`.
  Fit fit(const Signature& signature, Fit least) const;

  // The result of each instruction, for a signature that fits. They last until this thread asks again.
  const std::vector<int64_t>& results(const Signature& signature) const;

  size_t size() const { return instructions_.size(); }

 private:
  struct Instruction {
    int64_t opcode, left, right;
  };

  Fit run(const Signature& signature, size_t count, Fit least) const;

  std::vector<Instruction> instructions_;
  size_t guarded_ = 0;  // The instructions up to the last guard.
};

}  // namespace ort_triton
