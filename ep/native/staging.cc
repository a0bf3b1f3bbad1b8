#include "staging.h"

#include <link.h>

#include <cstring>
#include <iterator>
#include <map>

namespace ort_triton {
namespace {

// By ONNX's number for the type. A string has no size.
constexpr size_t kElementBytes[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 8, 16, 2, 1, 1, 1, 1};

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

struct HostTensor {
  explicit HostTensor(const ort::Value* value) {
    ort::ShapeInfo* info = nullptr;
    std::vector<int64_t> type;
    ort::check(ort::GetTensorMutableData(value, &data));
    ort::check(ort::GetTensorTypeAndShape(value, &info));
    ort::append_type(ort::Owned<ort::ShapeInfo>(info).get(), type);
    const auto element = static_cast<size_t>(type[0]);
    bytes = element < std::size(kElementBytes) ? kElementBytes[element] : 0;
    if (!bytes) throw std::runtime_error("a tensor of this type cannot be copied to the GPU");
    for (size_t i = 2; i < type.size(); ++i) bytes *= static_cast<size_t>(type[i]);
  }

  void* data = nullptr;
  size_t bytes = 0;
};

}  // namespace

void require_cuda_provider() {
  const auto is_provider = [](dl_phdr_info* library, size_t, void*) -> int {
    return std::strstr(library->dlpi_name, "onnxruntime_providers_cuda") != nullptr;
  };
  if (!dl_iterate_phdr(is_provider, nullptr)) fail_for_lack_of_a_gpu();
}

Staging::Staging(ort::KernelContext* context)
    : context_(context),
      device_(find_gpu(context, arena_)),
      cuda_context_(context_on(device_)),
      current_(cuda_context_) {}

Staging::~Staging() {
  for (void* data : allocated_) ort::succeeded(ort::AllocatorFree(arena_.get(), data));
}

void Staging::run(const Plan& plan, size_t input_count) {
  std::vector<HostTensor> sources, targets;
  for (size_t i = 0; i < input_count; ++i) {
    const ort::Value* input = nullptr;
    ort::check(ort::KernelContext_GetInput(context_, i, &input));
    sources.emplace_back(input);
  }
  for (const std::vector<int64_t>& shape : plan.output_shapes()) {
    ort::Value* output = nullptr;
    const size_t index = targets.size();
    ort::check(ort::KernelContext_GetOutput(context_, index, shape.data(), shape.size(), &output));
    targets.emplace_back(output);
  }

  std::vector<void*> inputs, outputs;
  for (const HostTensor& source : sources) inputs.push_back(allocate(source.bytes));
  for (const HostTensor& target : targets) outputs.push_back(allocate(target.bytes));
  void* const scratch = allocate(plan.scratch_bytes());

  const cuda::Stream stream = cuda::stream_of_this_thread();
  for (size_t i = 0; i < inputs.size(); ++i) {
    cuda::upload(inputs[i], sources[i].data, sources[i].bytes, stream);
  }
  plan.launch({inputs.data(), outputs.data(), &scratch}, stream);
  for (size_t i = 0; i < outputs.size(); ++i) {
    cuda::download(targets[i].data, outputs[i], targets[i].bytes, stream);
  }
  cuda::synchronize(stream);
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
