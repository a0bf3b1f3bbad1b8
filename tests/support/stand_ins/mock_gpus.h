// The part of a stand-in driver that describes its GPUs and their contexts.
// MOCK_CAPABILITY lists their compute capabilities, as in "90 75". It is 0 for no GPU.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <vector>

namespace {

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void *stream, *attributes;
  unsigned attribute_count;
};

constexpr int kMultiprocessors = 132, kInvalidValue = 1, kNoDevice = 100, kInvalidDevice = 101;

std::vector<int> capabilities() {
  const char* given = std::getenv("MOCK_CAPABILITY");
  std::istringstream words(given ? given : "90");
  std::vector<int> found;
  for (int capability; words >> capability && capability;) found.push_back(capability);
  return found;
}

template <typename T>
int give(T* to, T value) {
  *to = value;
  return 0;
}

// A context is its GPU's ordinal plus one, and so is the lowest byte of a stream.
using Handle = uintptr_t;
thread_local Handle current = 1, pushed_over[16];
thread_local int pushes = 0;

}  // namespace

extern "C" {

int cuInit(unsigned) { return capabilities().empty() ? kNoDevice : 0; }
int cuDriverGetVersion(int* version) { return give(version, 13000); }
int cuGetErrorString(int, const char** text) { return give(text, "refused by the mock"); }
int cuDeviceGetCount(int* count) { return give<int>(count, capabilities().size()); }

int cuDeviceGetAttribute(int* value, int attribute, unsigned device) {
  if (device >= capabilities().size()) return kInvalidDevice;
  const int capability = capabilities()[device];
  switch (attribute) {
    case 16:
      return give(value, kMultiprocessors);
    case 75:
      return give(value, capability / 10);
    case 76:
      return give(value, capability % 10);
    case 97:
      return give(value, 227 * 1024);
  }
  return kInvalidValue;
}

int cuDeviceGetName(char* name, int size, unsigned device) {
  if (device >= capabilities().size()) return kInvalidDevice;
  const char* known = capabilities()[device] == 75 ? "Tesla T4" : "NVIDIA H100 80GB HBM3";
  return std::snprintf(name, size, "%s", known) < 0;
}

int cuStreamGetCtx(Handle stream, Handle* context) {
  return give(context, stream > 0xff ? stream & 0xff : current);
}
int cuDevicePrimaryCtxRetain(Handle* context, int device) {
  return give<Handle>(context, device + 1);
}
int cuCtxGetCurrent(Handle* context) { return give(context, current); }
int cuCtxGetId(void*, unsigned long long* id) { return give<unsigned long long>(id, current); }
int cuCtxGetDevice(int* device) { return give<int>(device, current - 1); }
int cuCtxPushCurrent_v2(Handle context) {
  pushed_over[pushes++] = current;
  return give(&current, context);
}
int cuCtxPopCurrent_v2(Handle*) { return give(&current, pushed_over[--pushes]); }
int cuFuncSetAttribute(void*, int, int) { return 0; }
int cuThreadExchangeStreamCaptureMode(int*) { return 0; }
}
