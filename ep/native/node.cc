#include "node.h"

#include <algorithm>
#include <list>
#include <optional>

#include "bundle.h"
#include "host.h"
#include "ort_support.h"
#include "staging.h"

namespace ort_triton {
namespace {

constexpr size_t kMaxPlansPerNode = 1024;

// The nodes that exist, in order of creation. Leaked, since sessions can outlive statics.
struct LiveNodes {
  std::mutex mutex;
  std::list<const Description*> descriptions;
}& live = *new LiveNodes;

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
    : executor_(op.executor),
      bundle_(op.bundle),
      description_(std::move(description)),
      arena_(arena_of_provider(info)) {
  const std::lock_guard lock(live.mutex);
  live.descriptions.push_back(&description_);
}

Node::~Node() {
  const std::lock_guard lock(live.mutex);
  live.descriptions.erase(
      std::find(live.descriptions.begin(), live.descriptions.end(), &description_));
}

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

  const Interface& interface = description_.interface;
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
  std::shared_ptr<const Plan> plan = plan_for(signature);
  for (size_t i = 0; i < outputs.size(); ++i) {
    ort::Value* output = nullptr;
    const std::vector<int64_t>& shape = plan->output_shapes()[i];
    ort::check(ort::KernelContext_GetOutput(context, i, shape.data(), shape.size(), &output));
    if (!output) throw std::runtime_error("output " + std::to_string(i) + " is missing");
    outputs[i] = data_of(output);
  }
  if (!std::all_of(outputs.begin(), outputs.end(), is_aligned)) {
    std::transform(outputs.begin(), outputs.end(), signature.end() - outputs.size(), is_aligned);
    plan = plan_for(signature);
  }

  if (executor_ == Executor::kCuda) {
    const Scratch scratch(context, arena_.get(), plan->scratch_bytes());
    plan->launch({inputs.data(), outputs.data(), &scratch.data}, stream);
  } else if (staging) {
    staging->run(*plan, inputs.size());
  } else {
    Writer details;
    details.bytes(description_.message).array(signature).array(inputs).array(outputs);
    host::ask(host::kInterpret, details);
  }
}

std::shared_ptr<const Plan> Node::plan_for(const Signature& signature) {
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = plans_.find(signature); found != plans_.end()) {
      found->second.last_use = ++uses_;
      return found->second.plan;
    }
  }
  const std::string message = bundle_ ? look_up(signature) : ask_python(signature);
  const auto plan = std::make_shared<const Plan>(message, description_.interface.inputs.size());
  if (plan->output_shapes().size() != description_.interface.output_elements.size()) {
    throw std::runtime_error("the plan and the node differ in their number of outputs");
  }

  const std::lock_guard lock(mutex_);
  if (plans_.size() >= kMaxPlansPerNode) {
    plans_.erase(std::min_element(plans_.begin(), plans_.end(), [](auto& left, auto& right) {
      return left.second.last_use < right.second.last_use;
    }));
  }
  plans_[signature] = {plan, ++uses_};
  return plan;
}

std::string Node::ask_python(const Signature& signature) const {
  Writer details;
  details.bytes(description_.message).array(signature);
  details.word(reinterpret_cast<intptr_t>(description_.session));
  return host::ask(host::kPlan, details);
}

std::string Node::look_up(const Signature& signature) const {
  const Interface& interface = description_.interface;
  auto word = signature.begin() + 3;
  const auto require_aligned = [&](const char* role, size_t index) {
    if (*word++) return;
    throw std::runtime_error(role + std::to_string(index) +
                             " does not start at a multiple of 16 bytes, which a bundle's kernels "
                             "need: bind memory that does");
  };
  TensorTypes inputs;
  for (size_t i = 0; i < interface.inputs.size(); ++i) {
    const int64_t element = *word++, rank = *word++;
    inputs.push_back({element, {word, word + rank}});
    word += rank;
    require_aligned("input ", i);
  }
  for (size_t i = 0; i < interface.output_elements.size(); ++i) require_aligned("output ", i);
  return bundle_->plan(interface, inputs, static_cast<int>(signature[0]), signature[2]);
}

// Lets Python compile a session's kernels together, when the first of them turns out to be needed.
ORT_TRITON_EXPORT const char* ort_triton_describe_session(const void* session, size_t* size) {
  thread_local std::string message;
  const std::lock_guard lock(live.mutex);
  Writer out;
  for (const Description* description : live.descriptions) {
    if (description->session == session) out.bytes(description->message);
  }
  message = out.message();
  *size = message.size();
  return message.data();
}

}  // namespace ort_triton
