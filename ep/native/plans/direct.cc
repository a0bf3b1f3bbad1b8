// Runs plans outside ORT, by the same launcher: for tuning, and for calls on torch tensors.
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "../host.h"
#include "plan.h"

namespace ort_triton {
namespace {

struct LoadedPlan {
  cuda::Context context;
  Plan plan;
};

// The interpreter has no context.
std::optional<cuda::Current> current_if_any(cuda::Context context) {
  return context ? std::optional<cuda::Current>(context) : std::nullopt;
}

}  // namespace

ORT_TRITON_EXPORT const char* ort_triton_load(const char* message, size_t size, size_t input_count,
                                              int device, LoadedPlan** loaded) {
  return error_of([&] {
    const cuda::Context context = device < 0 ? nullptr : cuda::primary_context(device);
    const std::optional<cuda::Current> current = current_if_any(context);
    *loaded = new LoadedPlan{context, Plan({message, size}, input_count)};
  });
}

ORT_TRITON_EXPORT const char* ort_triton_launch(const LoadedPlan* loaded, void* const* inputs,
                                                void* const* outputs, void* scratch, void* stream) {
  return error_of([&] {
    const std::optional<cuda::Current> current = current_if_any(loaded->context);
    loaded->plan.launch({inputs, outputs, &scratch}, stream);
  });
}

ORT_TRITON_EXPORT void ort_triton_unload(LoadedPlan* loaded) { delete loaded; }

ORT_TRITON_EXPORT int64_t ort_triton_launch_count() { return launch_count; }

}  // namespace ort_triton
