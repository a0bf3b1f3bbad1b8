#include "node.h"

#include <algorithm>
#include <optional>

#include "host.h"
#include "ort_support.h"
#include "staging.h"

namespace ort_triton {
namespace {

void* data_of(const ort::Value* value) {
  void* data = nullptr;
  ort::check(ort::GetTensorMutableData(value, &data));
  return data;
}

bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

// The CUDA provider's own `use_tf32` option, which it returns in place of a pointer.
bool uses_tf32(const ort::KernelContext* context) {
  void* option = nullptr;
  const bool known = ort::succeeded(ort::KernelContext_GetResource(
      context, ort::kCudaResourceVersion, ort::kUseTf32Resource, &option));
  return known && option;
}

ort::Allocator* arena_of_provider(const ort::KernelInfo* info) {
  ort::Allocator* arena = nullptr;
  ort::check(ort::KernelInfoGetAllocator(info, ort::kDefaultMemory, &arena));
  return arena;
}

// Memory from the provider's own arena. Freeing it right after the launches is safe, because that
// arena gives it only to later work on the same stream. The arena that a tensor came from need not:
// a host may bind pinned memory, whose arena ignores streams.
class Scratch {
 public:
  Scratch(const ort::KernelContext* context, ort::Allocator* arena, size_t bytes) : arena_(arena) {
    if (bytes == 0) return;
    const ort::MemoryInfo* memory = nullptr;
    ort::check(ort::AllocatorGetInfo(arena, &memory));
    ort::check(ort::KernelContext_GetScratchBuffer(context, memory, bytes, &data));
    if (!data) throw std::runtime_error("out of memory for scratch space");
  }

  ~Scratch() {
    if (data) ort::succeeded(ort::AllocatorFree(arena_, data));
  }

  void* data = nullptr;

 private:
  ort::Allocator* const arena_;
};

}  // namespace

Node::Node(const Op& op, const ort::KernelInfo* info, Description description)
    : executor_(op.executor), layer_(op, std::move(description)), arena_(arena_of_provider(info)) {}

void Node::compute(ort::KernelContext* context) {
  Signature signature{-1, 0, 0};
  signature.reserve(64);
  cuda::Stream stream = nullptr;
  std::optional<cuda::Current> current;
  std::optional<Staging> staging;
  if (executor_ == Executor::kCuda) {
    ort::check(ort::KernelContext_GetGPUComputeStream(context, &stream));
    const cuda::Context cuda_context = cuda::context_of(stream);
    current.emplace(cuda_context);
    signature = {cuda::current_device(), reinterpret_cast<intptr_t>(cuda_context),
                 uses_tf32(context)};
  } else if (executor_ == Executor::kStaged) {
    staging.emplace(context);
    signature = {staging->device(), reinterpret_cast<intptr_t>(staging->cuda_context()), false};
  }

  const Interface& interface = layer_.description().interface;
  std::vector<void*> inputs(interface.inputs.size()), outputs(interface.output_elements.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const ort::Value* input = nullptr;
    ort::ShapeInfo* type = nullptr;
    ort::check(ort::KernelContext_GetInput(context, i, &input));
    if (!input) throw std::runtime_error("input " + std::to_string(i) + " is missing");
    ort::check(ort::GetTensorTypeAndShape(input, &type));
    ort::append_type(ort::Owned<ort::ShapeInfo>(type).get(), signature);
    inputs[i] = data_of(input);
    signature.push_back(is_aligned(inputs[i]));
  }

  // An output has no address until a plan gives its shape, so it is first assumed to be aligned.
  signature.insert(signature.end(), outputs.size(), true);
  std::shared_ptr<const Plan> plan = layer_.plan_for(signature);
  for (size_t i = 0; i < outputs.size(); ++i) {
    ort::Value* output = nullptr;
    const std::vector<int64_t>& shape = plan->output_shapes()[i];
    ort::check(ort::KernelContext_GetOutput(context, i, shape.data(), shape.size(), &output));
    if (!output) throw std::runtime_error("output " + std::to_string(i) + " is missing");
    outputs[i] = data_of(output);
  }
  if (!std::all_of(outputs.begin(), outputs.end(), is_aligned)) {
    std::transform(outputs.begin(), outputs.end(), signature.end() - outputs.size(), is_aligned);
    plan = layer_.plan_for(signature);
  }

  if (executor_ == Executor::kCuda) {
    const Scratch scratch(context, arena_.get(), plan->scratch_bytes());
    plan->launch({inputs.data(), outputs.data(), &scratch.data}, stream);
  } else if (staging) {
    staging->run(*plan, inputs.size());
  } else {
    Writer details;
    details.bytes(layer_.description().message).array(signature).array(inputs).array(outputs);
    host::ask(host::kInterpret, details);
  }
}

}  // namespace ort_triton
