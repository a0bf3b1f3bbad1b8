// A libcuda.so.1 that runs nothing. It appends each load and launch to the file MOCK_LOG.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <string>
#include <utility>

#include "mock_gpus.h"

namespace {

int note(const std::string& line) {
  if (const char* path = std::getenv("MOCK_LOG")) {
    FILE* log = std::fopen(path, "a");
    std::fprintf(log, "%s\n", line.c_str());
    std::fclose(log);
  }
  return 0;
}

std::list<std::string> functions;
thread_local std::string next_maps;  // Those of the launch to come.

}  // namespace

extern "C" {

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
