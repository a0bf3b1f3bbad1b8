// Enough of CUDA's driver and runtime for ONNX Runtime's real CUDA provider. GPU memory is host
// memory and kernels do nothing. fake_cuda.py adds the functions that need only succeed.
#include <dlfcn.h>
#include <driver_types.h>
#include <elf.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "mock_gpus.h"

namespace {

enum Memory { kPageable, kPinned, kDevice };

struct Block {
  size_t size;
  Memory memory;
};

struct Kernel {
  std::string name;
  int parameter_count;
  uint64_t code;  // A hash of it.
};

// The driver's copies to or from pinned memory happen as late as they may: when they are awaited.
struct Pending {
  void *to, *from;
  size_t size;
  uint64_t number;
};

struct Event {
  Handle stream;
  uint64_t number;
};

// Leaked, since the provider frees memory as the process exits.
struct State {
  std::mutex mutex;
  std::map<uintptr_t, Block> blocks;
  std::map<const void*, const char*> ort_kernels;
  std::map<Handle, std::deque<Pending>> pending;
  uint64_t copies = 0;
  std::atomic<size_t> bytes_copied[3] = {};  // By the driver, for each kind of host memory.
  std::atomic<bool> refuses[3] = {};
}& state = *new State;

std::atomic<Handle> handles;
std::atomic<void (*)(const char*, int, Handle, const uint64_t*, int, int, uint64_t)> on_launch;
std::atomic<void (*)(Handle)> on_wait;

int create(Handle* handle) { return give(handle, ++handles << 8 | current); }

int allocate(void** address, size_t size, Memory memory) {
  if (state.refuses[memory]) return cudaErrorMemoryAllocation;
  if (posix_memalign(address, 256, size)) return cudaErrorMemoryAllocation;
  const std::lock_guard lock(state.mutex);
  state.blocks[reinterpret_cast<uintptr_t>(*address)] = {size, memory};
  return 0;
}

int release(void* address) {
  const std::lock_guard lock(state.mutex);
  state.blocks.erase(reinterpret_cast<uintptr_t>(address));
  std::free(address);
  return 0;
}

int await(Event event) {
  const std::lock_guard lock(state.mutex);
  auto& queue = state.pending[event.stream];
  for (; !queue.empty() && queue.front().number <= event.number; queue.pop_front()) {
    std::memmove(queue.front().to, queue.front().from, queue.front().size);
  }
  return 0;
}

// A cubin has one record for each of its kernel's parameters, in a section named .nv.info.KERNEL.
int count_parameters(const char* cubin) {
  constexpr int kHasPayload = 4, kParameter = 0x17, kLargeParameter = 0x45;
  const auto& file = *reinterpret_cast<const Elf64_Ehdr*>(cubin);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(cubin + file.e_shoff);
  const char* names = cubin + sections[file.e_shstrndx].sh_offset;
  int count = 0;
  for (const Elf64_Shdr* section = sections; section < sections + file.e_shnum; ++section) {
    if (std::strncmp(names + section->sh_name, ".nv.info.", 9)) continue;
    const auto* record = reinterpret_cast<const uint8_t*>(cubin + section->sh_offset);
    for (const uint8_t* end = record + section->sh_size; record < end;) {
      count += record[1] == kParameter || record[1] == kLargeParameter;
      record += 4 + (record[0] == kHasPayload ? record[2] | record[3] << 8 : 0);
    }
  }
  return count;
}

std::vector<uint64_t> words_of(const Kernel* kernel, uint64_t** parameters) {
  std::vector<uint64_t> words;
  for (int i = 0; i < kernel->parameter_count; ++i) words.push_back(*parameters[i]);
  return words;
}

void report_launch(const Kernel* kernel, Handle stream, const std::vector<uint64_t>& words,
                   bool overlaps) {
  if (const auto tell = on_launch.load()) {
    tell(kernel->name.c_str(), current - 1, stream, words.data(), words.size(), overlaps,
         kernel->code);
  }
}

}  // namespace

#include "fake_graphs.h"

extern "C" {

// For fake_cuda.py.

void fake_cuda_watch(decltype(on_launch.load()) launch, decltype(on_wait.load()) wait) {
  on_launch = launch, on_wait = wait;
}

Memory fake_cuda_memory_at(uintptr_t address) {
  const std::lock_guard lock(state.mutex);
  const auto next = state.blocks.upper_bound(address);
  if (next == state.blocks.begin()) return kPageable;
  const auto& [start, block] = *std::prev(next);
  return address - start < block.size ? block.memory : kPageable;
}

size_t fake_cuda_bytes_held(Memory memory) {
  const std::lock_guard lock(state.mutex);
  size_t total = 0;
  for (const auto& [start, block] : state.blocks) total += block.memory == memory ? block.size : 0;
  return total;
}

size_t fake_cuda_bytes_copied(Memory memory) { return state.bytes_copied[memory]; }
void fake_cuda_refuse(Memory memory, int refuses) { state.refuses[memory] = refuses; }

// The driver, as our library uses it.

int cuMemHostAlloc(void** address, size_t size) { return allocate(address, size, kPinned); }
int cuPointerGetAttributes(unsigned, int*, Memory** memory, uintptr_t address) {
  return give(*memory, fake_cuda_memory_at(address));
}
int cuEventCreate(Event** event) { return give(event, new Event{}); }
int cuEventRecord(Event* event, Handle stream) {
  const std::lock_guard lock(state.mutex);
  return give(event, {stream, state.copies});
}
int cuEventSynchronize(Event* event) { return await(*event); }
int cuStreamCreate(Handle* stream) { return create(stream); }
int cuStreamDestroy_v2(Handle) { return 0; }
int cuModuleLoadData(Kernel** module, const char* cubin) {
  const std::string_view code(cubin, reinterpret_cast<const Elf64_Ehdr*>(cubin)->e_shoff);
  return give(module, new Kernel{"", count_parameters(cubin), std::hash<std::string_view>()(code)});
}
int cuModuleGetFunction(Kernel** kernel, Kernel* module, const char* name) {
  module->name = name;
  return give(kernel, module);
}
int cuTensorMapEncodeTiled(uint64_t* map, int, unsigned, uint64_t address) {
  return give(map, address);
}

int cuLaunchKernelEx(const LaunchConfig* config, const Kernel* kernel, uint64_t** parameters) {
  report_launch(kernel, Handle(config->stream), words_of(kernel, parameters),
                config->attribute_count);
  return 0;
}

// The driver, as cuda-bindings uses it.

int cuGetProcAddress_v2(const char* name, void** function) {
  void* self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  void* newer = dlsym(self, (name + std::string("_v2")).c_str());
  return give(function, newer ? newer : dlsym(self, name));
}
int cuMemAlloc_v2(void** address, size_t size) { return allocate(address, size, kDevice); }
int cuMemFree_v2(void* address) { return release(address); }
int cuMemHostRegister_v2(uintptr_t address, size_t size) {
  if (state.refuses[kPinned]) return cudaErrorMemoryAllocation;
  const std::lock_guard lock(state.mutex);
  return give(&state.blocks[address], {size, kPinned});
}
int cuMemHostUnregister(uintptr_t address) {
  const std::lock_guard lock(state.mutex);
  return state.blocks.erase(address) ? 0 : kInvalidValue;
}
int cuMemHostGetDevicePointer_v2(void** device, void* host) { return give(device, host); }
int cuPointerGetAttribute(Memory* memory, int, uintptr_t address) {
  return (*memory = fake_cuda_memory_at(address)) ? 0 : kInvalidValue;
}

// The runtime, as the provider uses it, and its twins in the driver.

int cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count); }
int cudaGetDevice(int* device) { return cuCtxGetDevice(device); }
static thread_local int last_error = 0;
int cudaGetLastError() { return std::exchange(last_error, 0); }
int cudaSetDevice(unsigned device) {
  if (device >= capabilities().size()) return last_error = kInvalidDevice;
  return give<Handle>(&current, device + 1);
}
int cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
int cudaRuntimeGetVersion(int* version) { return cuDriverGetVersion(version); }
const char* cudaGetErrorString(int) { return "refused by the mock"; }
const char* cudaGetErrorName(int) { return "cudaErrorMock"; }
int cudaMemGetInfo(size_t* free, size_t* total) { return give(free, *total = size_t{16} << 30); }

int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device) ? give(value, 1024) : 0;
}

int cudaGetDeviceProperties(cudaDeviceProp* gpu, int device) {
  *gpu = {};
  cuDeviceGetAttribute(&gpu->major, cudaDevAttrComputeCapabilityMajor, device);
  cuDeviceGetAttribute(&gpu->minor, cudaDevAttrComputeCapabilityMinor, device);
  gpu->multiProcessorCount = kMultiprocessors;
  gpu->warpSize = 32;
  gpu->maxThreadsPerBlock = gpu->maxThreadsPerMultiProcessor = 1024;
  gpu->sharedMemPerBlock = gpu->sharedMemPerBlockOptin = gpu->sharedMemPerMultiprocessor = 48 << 10;
  for (int& size : gpu->maxThreadsDim) size = 1024;
  for (int& size : gpu->maxGridSize) size = 65535;
  return cuDeviceGetName(gpu->name, sizeof gpu->name, device);
}

int cudaMalloc(void** address, size_t size) { return allocate(address, size, kDevice); }
int cudaMallocHost(void** address, size_t size) { return allocate(address, size, kPinned); }
int cudaHostAlloc(void** address, size_t size) { return allocate(address, size, kPinned); }
int cudaFree(void* address) { return release(address); }
int cudaFreeHost(void* address) { return release(address); }
int cudaMemcpy(void* to, const void* from, size_t size) {
  return size && !std::memmove(to, from, size);
}
int cudaMemcpyAsync(void* to, const void* from, size_t size) { return cudaMemcpy(to, from, size); }
static int enqueue_copy(void* to, void* from, size_t size, Handle stream, void* host) {
  const Memory memory = fake_cuda_memory_at(reinterpret_cast<uintptr_t>(host));
  state.bytes_copied[memory] += size;
  if (memory != kPinned) return cudaMemcpy(to, from, size);
  const std::lock_guard lock(state.mutex);
  state.pending[stream].push_back({to, from, size, ++state.copies});
  return 0;
}
int cuMemcpyHtoDAsync_v2(void* to, void* from, size_t size, Handle stream) {
  return enqueue_copy(to, from, size, stream, from);
}
int cuMemcpyDtoHAsync_v2(void* to, void* from, size_t size, Handle stream) {
  return enqueue_copy(to, from, size, stream, to);
}
int cuMemcpyAsync(void* to, void* from, size_t size, Handle stream) {
  return enqueue_copy(to, from, size, stream, from);
}
int cudaMemsetAsync(void* to, int byte, size_t size) {
  std::memset(to, byte, size);
  return 0;
}
int cudaPointerGetAttributes(cudaPointerAttributes* attributes, uintptr_t address) {
  return give(attributes, {static_cast<cudaMemoryType>(fake_cuda_memory_at(address))});
}

int cudaStreamCreate(Handle* stream) { return create(stream); }
int cudaStreamCreateWithFlags(Handle* stream) { return create(stream); }
int cudaStreamCreateWithPriority(Handle* stream) { return create(stream); }
int cudaStreamIsCapturing(Handle, int* status) { return give(status, 0); }
int cudaStreamSynchronize(Handle stream) {
  if (const auto tell = on_wait.load()) tell(stream);
  return await({stream, UINT64_MAX});
}
int cuStreamSynchronize(Handle stream) { return cudaStreamSynchronize(stream); }
int cudaLaunchHostFunc(Handle, void (*function)(void*), void* argument) {
  function(argument);
  return 0;
}
int cudaEventCreateWithFlags(Handle* event) { return create(event); }
int cublasCreate_v2(Handle* library) { return create(library); }
int cublasLtCreate(Handle* library) { return create(library); }
int cudnnCreate(Handle* library) { return create(library); }
size_t cudnnGetVersion() { return 91900; }

// What nvcc's code calls for `kernel<<<...>>>()`.

void** __cudaRegisterFatBinary(void*) { return new void*; }
void __cudaRegisterFunction(void**, const void* stub, char*, const char* name) {
  state.ort_kernels[stub] = name;
}
int __cudaGetKernel(const void** kernel, const void* stub) { return give(kernel, stub); }
int __cudaLaunchKernel(const void* stub) {
  if (const auto tell = on_launch.load()) {
    tell(state.ort_kernels.at(stub), current - 1, 0, nullptr, 0, false, 0);
  }
  return 0;
}
}
