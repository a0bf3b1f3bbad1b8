#include "staging.h"

#include <link.h>

#include <cstring>
#include <map>

#include "../interface.h"

namespace ort_triton {
namespace {

[[noreturn]] void fail_for_lack_of_a_gpu() {
  throw std::runtime_error(
      "ONNX Runtime placed this node on the CPU, where Triton kernels cannot run, and the session "
      "has no GPU. Either make CUDAExecutionProvider load (ort_triton.InferenceSession finds its "
      "libraries), or do not register the library, so that the node's standard ONNX body runs, or "
      "set TRITON_INTERPRET=1 to debug in Triton's interpreter");
}

// A session has an arena for the GPU that it uses, and for no other.
int find_gpu(const ort::KernelContext* context, ort::Owned<ort::Allocator>& arena) {
  static const int count = cuda::device_count();
  for (int device = 0; device < count; ++device) {
    ort::MemoryInfo* memory = nullptr;
    ort::Allocator* allocator = nullptr;
    ort::check(ort::CreateMemoryInfo("Cuda", ort::kArena, device, ort::kDefaultMemory, &memory));
    const ort::Owned<ort::MemoryInfo> owned(memory);
    if (ort::succeeded(ort::KernelContext_GetAllocator(context, memory, &allocator))) {
      arena.reset(allocator);
      return device;
    }
  }
  fail_for_lack_of_a_gpu();
}

cuda::Context context_on(int device) {
  thread_local std::map<int, cuda::Context> retained;
  cuda::Context& context = retained[device];
  return context ? context : context = cuda::primary_context(device);
}

}  // namespace

size_t bytes_in(const ort::Value* tensor) {
  std::vector<int64_t> type;
  ort::append_type(tensor, type);
  return bytes_of(type[0], type.data() + 2, type.size() - 2);
}

void require_cuda_provider() {
  const auto is_provider = [](dl_phdr_info* library, size_t, void*) -> int {
    return std::strstr(library->dlpi_name, "onnxruntime_providers_cuda") != nullptr;
  };
  if (!dl_iterate_phdr(is_provider, nullptr)) fail_for_lack_of_a_gpu();
}

Staging::Staging(ort::KernelContext* context)
    : device_(find_gpu(context, arena_)),
      cuda_context_(context_on(device_)),
      current_(cuda_context_) {}

Staging::~Staging() {
  for (void* data : allocated_) ort::succeeded(ort::AllocatorFree(arena_.get(), data));
}

void* Staging::input(const ort::Value* tensor) {
  const size_t bytes = bytes_in(tensor);
  void* const copy = allocate(bytes);
  cuda::upload(copy, ort::data_of(tensor), bytes, stream());
  return copy;
}

void* Staging::output(const ort::Value* tensor) {
  const size_t bytes = bytes_in(tensor);
  return downloads_.emplace_back(Download{ort::data_of(tensor), allocate(bytes), bytes}).from;
}

void Staging::finish() {
  for (const auto& [to, from, bytes] : downloads_) cuda::download(to, from, bytes, stream());
  cuda::synchronize(stream());
}

// Asked without a stream, the arena gives only memory that no stream's pending work uses.
void* Staging::allocate(size_t bytes) {
  if (bytes == 0) return nullptr;
  void* data = nullptr;
  ort::check(ort::AllocatorAlloc(arena_.get(), bytes, &data));
  if (!data) throw std::runtime_error("out of GPU memory");
  return allocated_.emplace_back(data);
}

}  // namespace ort_triton
