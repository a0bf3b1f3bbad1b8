// The one way out to Python. ep/bridge/answers.py answers.
//
// Asking takes the GIL, and ORT sometimes calls us while holding it. So no lock is ever held
// across a question.
#pragma once

#include <exception>
#include <string>

#include "wire.h"

#define ORT_TRITON_EXPORT extern "C" __attribute__((visibility("default")))

namespace ort_triton {

// Runs `body` for Python. Returns the error's text, or null.
template <typename Body>
const char* error_of(Body&& body) noexcept {
  thread_local std::string text;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    text = error.what();
    return text.c_str();
  }
}

}  // namespace ort_triton

namespace ort_triton::host {

enum Question { kListOps, kCheckNode, kStoredPlans, kPlan, kKernel, kObserve, kInterpret };

// Whether Python has loaded this copy of the library.
bool is_attached();

// Returns the answer, or throws the host's error.
std::string ask(Question question, const Writer& details);

// A stored plan has outlasted one of its kernels.
struct MissingKernel : std::runtime_error {
  MissingKernel() : std::runtime_error("a kernel is no longer in the cache") {}
};

std::string cubin_of(std::string_view digest);

}  // namespace ort_triton::host
