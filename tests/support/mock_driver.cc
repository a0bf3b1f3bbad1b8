// A libcuda.so.1 that runs nothing. It appends each load and launch to the file MOCK_LOG.
// MOCK_CAPABILITY is that of its one GPU, or 0 for none.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <string>
#include <utility>

namespace {

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void *stream, *attributes;
  unsigned attribute_count;
};

int capability() {
  const char* given = std::getenv("MOCK_CAPABILITY");
  return given ? std::atoi(given) : 90;
}

int note(const std::string& line) {
  if (const char* path = std::getenv("MOCK_LOG")) {
    FILE* log = std::fopen(path, "a");
    std::fprintf(log, "%s\n", line.c_str());
    std::fclose(log);
  }
  return 0;
}

template <typename T>
int give(T* to, T value) {
  *to = value;
  return 0;
}

char context;
std::list<std::string> functions;
thread_local std::string next_maps;  // Those of the launch to come.

}  // namespace

extern "C" {

int cuInit(unsigned) { return capability() ? 0 : 100; }
int cuDriverGetVersion(int* version) { return give(version, 13000); }
int cuGetErrorString(int, const char** text) { return give(text, "refused by the mock"); }
int cuDeviceGetCount(int* count) { return give(count, 1); }
int cuDeviceGetName(char* name, int size, int) {
  return std::snprintf(name, size, "NVIDIA H100 80GB HBM3") < 0;
}
int cuDeviceGetAttribute(int* value, int attribute, int) {
  switch (attribute) {
    case 16:
      return give(value, 132);
    case 75:
      return give(value, capability() / 10);
    case 76:
      return give(value, capability() % 10);
    case 97:
      return give(value, 227 * 1024);
  }
  return 1;
}

int cuStreamGetCtx(void*, char** result) { return give(result, &context); }
int cuDevicePrimaryCtxRetain(char** result, int) { return give(result, &context); }
int cuCtxGetCurrent(char** result) { return give(result, &context); }
int cuCtxGetId(void*, unsigned long long* id) { return give(id, 1ull); }
int cuCtxPushCurrent_v2(void*) { return 0; }
int cuCtxPopCurrent_v2(void**) { return 0; }
int cuCtxGetDevice(int* device) { return give(device, 0); }
int cuFuncSetAttribute(void*, int, int) { return 0; }

int cuTensorMapEncodeTiled(void* map, int type, unsigned rank, void*, const uint64_t* sizes,
                           const uint64_t*, const unsigned* spans, const unsigned* steps, ...) {
  next_maps += " map" + std::to_string(type);
  for (unsigned i = 0; i < rank; ++i) {
    next_maps += "," + std::to_string(sizes[i]) + ":" + std::to_string(spans[i]) + ":" +
                 std::to_string(steps[i]);
  }
  return !std::memset(map, 0, 128);
}

// A module is known by where its ELF file has the table of sections, which grows with the code.
int cuModuleLoadData(uint64_t* module, const char* image) {
  if (std::strncmp(image, "\177ELF", 4)) return 200;
  std::memcpy(module, image + 40, sizeof *module);
  return 0;
}

int cuModuleGetFunction(std::string** function, uint64_t module, const char* name) {
  *function = &functions.emplace_back(name + ("@" + std::to_string(module)));
  return note("load " + **function);
}

int cuLaunchKernelEx(const LaunchConfig* config, const std::string* function, void**, void**) {
  std::string line = "launch " + *function;
  for (const unsigned number : {config->grid[0], config->grid[1], config->grid[2], config->block[0],
                                config->shared_bytes, config->attribute_count}) {
    line += " " + std::to_string(number);
  }
  return note(line + std::exchange(next_maps, ""));
}
}
