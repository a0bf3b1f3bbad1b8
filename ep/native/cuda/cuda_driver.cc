#include "cuda_driver.h"

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

#include "cuda_abi.h"
#include "cuda_entry.h"

namespace ort_triton::cuda {
namespace {

struct Driver {
  Entry<Stream, Context*> stream_context{"cuStreamGetCtx"};
  Entry<Context*, int> retain_primary_context{"cuDevicePrimaryCtxRetain"};
  Entry<Context*> current_context{"cuCtxGetCurrent"};
  Entry<Context, unsigned long long*> context_id{"cuCtxGetId"};
  Entry<Context> push_context{"cuCtxPushCurrent_v2"};
  Entry<Context*> pop_context{"cuCtxPopCurrent_v2"};
  Entry<int*> current_device{"cuCtxGetDevice"};
  Entry<void**, const void*> load_module{"cuModuleLoadData"};
  Entry<Function*, void*, const char*> find_function{"cuModuleGetFunction"};
  Entry<Function, int, int> set_attribute{"cuFuncSetAttribute"};
  Entry<const LaunchConfig*, Function, void**, void**> launch{"cuLaunchKernelEx"};
  Entry<int*> version{"cuDriverGetVersion"};
  Entry<TensorMap*, unsigned, unsigned, int64_t, const uint64_t*, const uint64_t*, const unsigned*,
        const unsigned*, int, unsigned, int, int>
      encode_map{"cuTensorMapEncodeTiled"};
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

}  // namespace

int device_count() {
  int count = 0;
  try {
    Entry<unsigned>{"cuInit"}(0);
    Entry<int*>{"cuDeviceGetCount"}(&count);
  } catch (const std::runtime_error&) {
    return 0;
  }
  return count;
}

Gpu gpu_at(int device) {
  constexpr int kMajor = 75, kMinor = 76, kSharedBytes = 97;
  const auto attribute = [&](int number) {
    int value = 0;
    Entry<int*, int, int>{"cuDeviceGetAttribute"}(&value, number, device);
    return value;
  };
  char name[256] = {};
  Entry<char*, int, int>{"cuDeviceGetName"}(name, sizeof name - 1, device);
  return {name, 10 * attribute(kMajor) + attribute(kMinor), attribute(kSharedBytes)};
}

void encode(TensorMap* map, const MapLayout& layout, int64_t address) {
  std::array<uint64_t, MapLayout::kMaxRank> sizes{}, strides{};
  std::array<unsigned, MapLayout::kMaxRank> block{}, steps{};
  uint64_t last_byte = 0;
  for (size_t i = 0; i < layout.axes.size(); ++i) {
    const MapLayout::Axis& axis = layout.axes[i];
    sizes[i] = axis.size, strides[i] = axis.stride_bytes, steps[i] = axis.step;
    block[i] = axis.block * axis.step;  // The driver counts the elements that it skips.
    last_byte += (axis.size - 1) * axis.stride_bytes;
  }
  driver().encode_map(map, layout.element_type, static_cast<unsigned>(layout.axes.size()), address,
                      sizes.data(), strides.data() + 1, block.data(), steps.data(), 0,
                      layout.swizzle, kPromoteTo128Bytes, 0);

  // Drivers up to CUDA 13.1 set a bit that is only safe for tensors of 128 KiB or more.
  static const int version = [] {
    int number = 0;
    driver().version(&number);
    return number;
  }();
  if (version <= 13010 && last_byte + 1 < 128 * 1024) map->words[1] &= ~(uint64_t{1} << 21);
}

Context context_of(Stream stream) {
  Context context = nullptr;
  driver().stream_context(stream, &context);
  return context;
}

Context primary_context(int device) {
  Context context = nullptr;
  driver().retain_primary_context(&context, device);
  return context;
}

Current::Current(Context context) {
  Context current = nullptr;
  driver().current_context(&current);
  if (current != context) {
    driver().push_context(context);
    pushed_ = true;
  }
}

Current::~Current() {
  try {
    Context popped = nullptr;
    if (pushed_) driver().pop_context(&popped);
  } catch (const std::runtime_error&) {
    // Only a ruined context refuses, and its next launch reports that.
  }
}

unsigned long long id_of(Context context) {
  unsigned long long id = 0;
  driver().context_id(context, &id);
  return id;
}

int current_device() {
  int device = 0;
  driver().current_device(&device);
  return device;
}

// Modules stay loaded for the life of their context: a captured graph may still refer to them.
Function load(const Kernel& kernel) {
  static std::mutex mutex;
  struct Loaded {
    Function function;
    size_t shared_bytes;
  };
  static auto& loaded = *new std::map<std::pair<unsigned long long, std::string>, Loaded>;
  const std::pair key(id_of(nullptr), std::string(kernel.digest));

  std::unique_lock lock(mutex);
  auto found = loaded.find(key);
  if (found == loaded.end()) {
    // Runs go on meanwhile. If two threads load one kernel, the second module goes unused.
    lock.unlock();
    void* module = nullptr;
    Function function = nullptr;
    driver().load_module(&module, kernel.cubin().data());
    driver().find_function(&function, module, std::string(kernel.name).c_str());
    lock.lock();
    found = loaded.emplace(key, Loaded{function, 0}).first;
  }
  // Another grid may ask for more.
  auto& [function, allowed] = found->second;
  if (kernel.shared_bytes > allowed) {
    driver().set_attribute(function, kMaxDynamicSharedBytes, static_cast<int>(kernel.shared_bytes));
    allowed = kernel.shared_bytes;
  }
  return function;
}

void ignore_captures() {
  int relaxed = 2;
  Entry<int*>{"cuThreadExchangeStreamCaptureMode"}(&relaxed);
}

void launch(const Launch& launch, Stream stream) {
  const auto& [function, shape, parameters] = launch;
  LaunchAttribute overlap{kProgrammaticStreamSerialization, {1}};
  const LaunchConfig config{shape.grid, {shape.threads, 1, 1},   shape.shared_bytes, stream,
                            &overlap,   shape.overlaps ? 1u : 0u};
  driver().launch(&config, function, parameters, nullptr);
}

void upload(void* to, const void* from, size_t bytes, Stream stream) {
  static const Entry<void*, const void*, size_t, Stream> copy{"cuMemcpyHtoDAsync_v2"};
  if (bytes) copy(to, from, bytes, stream);
}

void download(void* to, const void* from, size_t bytes, Stream stream) {
  static const Entry<void*, const void*, size_t, Stream> copy{"cuMemcpyDtoHAsync_v2"};
  if (bytes) copy(to, from, bytes, stream);
}

void copy(void* to, const void* from, size_t bytes, Stream stream) {
  static const Entry<void*, const void*, size_t, Stream> enqueue{"cuMemcpyAsync"};
  enqueue(to, from, bytes, stream);
}

void synchronize(Stream stream) {
  static const Entry<Stream> wait{"cuStreamSynchronize"};
  wait(stream);
}

}  // namespace ort_triton::cuda
