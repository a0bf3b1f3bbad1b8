// Stands in for a profiler's NVTX injection library, and is built against NVIDIA's own header.
// It notes each range in the mock driver's log.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <cstdlib>
#include <fstream>

namespace {

int push(const char* name) {
  return !(std::ofstream(std::getenv("MOCK_LOG"), std::ios::app) << "launch in " << name << '\n');
}

int pop() { return push("nothing"); }

}  // namespace

extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t exported) {
  const auto* info =
      static_cast<const NvtxExportTableVersionInfo*>(exported(NVTX_ETID_VERSIONINFO));
  const auto* calls = static_cast<const NvtxExportTableCallbacks*>(exported(NVTX_ETID_CALLBACKS));
  if (info->struct_size != sizeof *info || calls->struct_size != sizeof *calls) return 0;
  info->SetInjectionNvtxVersion(NVTX_VERSION);

  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  for (const auto module : {NVTX_CB_MODULE_SYNC, NVTX_CB_MODULE_CORE2, NVTX_CB_MODULE_CORE}) {
    if (!calls->GetModuleFunctionTable(module, &table, &size) || size < NVTX_CBID_CORE_SIZE)
      return 0;
  }
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(push);
  *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return !std::getenv("PROFILER_REFUSES");
}
