// The CUDA driver's functions, found by name.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace ort_triton::cuda {

inline void* symbol(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* address = driver ? dlsym(driver, name) : nullptr;
  if (!address) throw std::runtime_error(std::string("no CUDA driver with ") + name + " was found");
  return address;
}

// A driver function that throws its errors.
template <typename... Parameters>
class Entry {
 public:
  explicit Entry(const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Parameters...)>(symbol(name))) {}

  void operator()(Parameters... parameters) const {
    const int result = function_(parameters...);
    if (result == 0) return;
    const char* text = nullptr;
    reinterpret_cast<int (*)(int, const char**)>(symbol("cuGetErrorString"))(result, &text);
    throw std::runtime_error(std::string(name_) + " failed with CUDA error " +
                             std::to_string(result) + ": " + (text ? text : "unknown"));
  }

  bool succeeds(Parameters... parameters) const { return function_(parameters...) == 0; }

 private:
  const char* name_;
  int (*function_)(Parameters...);
};

}  // namespace ort_triton::cuda
