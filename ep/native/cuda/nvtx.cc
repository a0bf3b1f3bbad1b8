// NVTX has no library to link. A profiler names one of its own in the environment, and each client
// shows that one where to put the addresses of its functions.
#include "nvtx.h"

#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>

namespace ort_triton::nvtx {
namespace {

constexpr int kCore = 1, kModules = 7;                     // Functions come in numbered modules,
constexpr int kRangePushA = 9, kRangePop = 11, kIds = 64;  // and have numbers there, from 1.

void* functions[kModules][kIds];
void** slots[kModules][kIds + 1];

// A profiler may give up if it cannot fill a module, so there is room for those that go unused.
int table_of(int module, void**** table, unsigned* size) {
  if (module < kCore || module >= kModules) return 0;
  for (int id = 1; id < kIds; ++id) slots[module][id] = &functions[module][id];
  if (table) *table = slots[module];
  if (size) *size = kIds;
  return 1;
}

const void* export_table(uint32_t id) {
  constexpr uint32_t kCallbacks = 1, kVersionInfo = 3;
  static const struct {
    size_t size;
    decltype(&table_of) get_table;
  } callbacks{sizeof callbacks, table_of};
  static const struct {
    size_t size;
    uint32_t version, reserved;
    void (*note_profilers_version)(uint32_t);
  } version{sizeof version, 3, 0, [](uint32_t) {}};
  if (id == kCallbacks) return &callbacks;
  return id == kVersionInfo ? &version : nullptr;
}

bool attach() {
  const char* path = secure_getenv("NVTX_INJECTION64_PATH");
  void* profiler = path ? dlopen(path, RTLD_LAZY) : nullptr;
  void* entry = profiler ? dlsym(profiler, "InitializeInjectionNvtx2") : nullptr;
  return entry && reinterpret_cast<int (*)(decltype(&export_table))>(entry)(export_table) &&
         functions[kCore][kRangePushA] && functions[kCore][kRangePop];
}

}  // namespace

bool is_profiled() {
  static const bool attached = attach();
  return attached;
}

Range::Range(const std::string& name) {
  if (!is_profiled()) return;
  reinterpret_cast<int (*)(const char*)>(functions[kCore][kRangePushA])(name.c_str());
}

Range::~Range() {
  if (is_profiled()) reinterpret_cast<int (*)()>(functions[kCore][kRangePop])();
}

}  // namespace ort_triton::nvtx
