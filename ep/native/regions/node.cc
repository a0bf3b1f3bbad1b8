#include "node.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "staging.h"

namespace ort_triton {
namespace {

constexpr size_t kMaxSchedules = 128;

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

const ort::Value* output_of(ort::KernelContext* context, const Schedule& schedule, size_t index) {
  ort::Value* output = nullptr;
  const std::vector<int64_t>& shape = schedule.output_shape(index);
  ort::check(ort::KernelContext_GetOutput(context, index, shape.data(), shape.size(), &output));
  if (!output) throw std::runtime_error("output " + std::to_string(index) + " is missing");
  return output;
}

// Returns whether the tensor is aligned.
bool add_address(const ort::Value* tensor, Addresses& addresses, Situation& situation) {
  void* const data = ort::data_of(tensor);
  const bool is_aligned = reinterpret_cast<uintptr_t>(data) % 16 == 0;
  if (!is_aligned) situation.push_back(static_cast<int64_t>(addresses.size()));
  addresses.push_back(data);
  return is_aligned;
}

// By at most an eighth. An arena that grows by just what is asked of it would otherwise keep a
// block for every shape that was the largest yet.
size_t rounded_up(size_t bytes) {
  size_t step = 256;
  while (step <= bytes / 16) step *= 2;
  return (bytes + step - 1) / step * step;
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
    ort::check(ort::KernelContext_GetScratchBuffer(context, memory, rounded_up(bytes), &data));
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

Node::Node(const Op& op, const ort::KernelInfo* info, Region region)
    : executor_(op.executor),
      region_(std::move(region)),
      arena_(arena_of_provider(info)),
      replays_(Replays::of_session(session_of(info))) {}

void Node::compute(ort::KernelContext* context) {
  if (executor_ == Executor::kStaged) return run_staged(context);
  if (executor_ == Executor::kInterpreter) return run_on_stream(context, {-1, 0, 0}, nullptr);
  cuda::Stream stream = nullptr;
  ort::check(ort::KernelContext_GetGPUComputeStream(context, &stream));
  const cuda::Context cuda_context = cuda::context_of(stream);
  const cuda::Current current(cuda_context);
  const auto context_word = reinterpret_cast<intptr_t>(cuda_context);
  run_on_stream(context, {cuda::current_device(), context_word, uses_tf32(context)}, stream);
}

void Node::run_on_stream(ort::KernelContext* context, Situation situation, cuda::Stream stream) {
  Addresses addresses;
  addresses.reserve(region_.outer_count() + 1);
  const std::vector<const ort::Value*> inputs = inputs_of(context, situation);
  for (const ort::Value* input : inputs) add_address(input, addresses, situation);

  // An output has no address until a schedule gives its shape, so it is first taken to be aligned.
  // The workspace comes before it, and so stays where it is when the caller keeps outputs.
  std::shared_ptr<const Schedule> schedule = schedule_for(situation);
  std::optional<Scratch> workspace;
  workspace.emplace(context, arena_.get(), schedule->workspace_bytes());
  bool are_aligned = true;
  for (size_t i = 0; i < region_.output_count; ++i) {
    are_aligned &= add_address(output_of(context, *schedule, i), addresses, situation);
  }
  if (!are_aligned) {
    schedule = schedule_for(situation);
    workspace.emplace(context, arena_.get(), schedule->workspace_bytes());
  }

  // A host may bind one buffer as an input and as an output, which suits ORT's unfused nodes. Most
  // of our kernels would overwrite what is still to be read, so they read a copy.
  std::list<Scratch> copies;
  const auto outputs = addresses.begin() + inputs.size();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!region_.constant_types[i].empty()) continue;
    const auto shared = std::find(outputs, addresses.end(), addresses[i]);
    if (shared == addresses.end() || schedule->may_share(i, shared - outputs)) continue;
    const size_t bytes = bytes_in(inputs[i]);
    if (bytes == 0) continue;
    void* const copy = copies.emplace_back(context, arena_.get(), bytes).data;
    if (executor_ == Executor::kCuda) {
      cuda::copy(copy, addresses[i], bytes, stream);
    } else {
      std::memcpy(copy, addresses[i], bytes);
    }
    addresses[i] = copy;
  }
  addresses.push_back(workspace->data);

  const bool may_replay = executor_ == Executor::kCuda;
  if (may_replay && replays_->replay(*schedule, addresses, stream, ++turn_)) return;
  schedule->launch(addresses, stream);
}

void Node::run_staged(ort::KernelContext* context) {
  Staging staging(context);
  Situation situation{staging.device(), reinterpret_cast<intptr_t>(staging.cuda_context()), false};
  const std::vector<const ort::Value*> inputs = inputs_of(context, situation);
  const std::shared_ptr<const Schedule> schedule = schedule_for(situation);
  Addresses addresses;
  for (const ort::Value* input : inputs) addresses.push_back(staging.input(input));
  for (size_t i = 0; i < region_.output_count; ++i) {
    addresses.push_back(staging.output(output_of(context, *schedule, i)));
  }
  addresses.push_back(staging.allocate(schedule->workspace_bytes()));
  schedule->launch(addresses, staging.stream());
  staging.finish();
}

std::vector<const ort::Value*> Node::inputs_of(ort::KernelContext* context,
                                               Situation& situation) const {
  situation.reserve(64);
  std::vector<const ort::Value*> inputs(region_.input_count);
  for (size_t i = 0; i < inputs.size(); ++i) {
    ort::check(ort::KernelContext_GetInput(context, i, &inputs[i]));
    if (!inputs[i]) throw std::runtime_error("input " + std::to_string(i) + " is missing");
    if (region_.constant_types[i].empty()) ort::append_type(inputs[i], situation);
  }
  return inputs;
}

std::shared_ptr<const Schedule> Node::schedule_for(const Situation& situation) {
  {
    const std::lock_guard lock(mutex_);
    const auto found = positions_.find(situation);
    if (found != positions_.end() && !found->second->schedule->is_outdated()) {
      kept_.splice(kept_.end(), kept_, found->second);
      return found->second->schedule;
    }
  }
  const auto destroy = [this](const Schedule* schedule) {
    replays_->forget(*schedule);
    delete schedule;
  };
  const std::shared_ptr<const Schedule> schedule(new Schedule(region_, situation), destroy);
  keep(situation, schedule);
  return schedule;
}

void Node::keep(const Situation& situation, std::shared_ptr<const Schedule> schedule) {
  std::list<Kept> dropped;  // Destroyed once the lock is released.
  const std::lock_guard lock(mutex_);
  const auto [position, is_new] = positions_.try_emplace(situation);
  if (!is_new) dropped.splice(dropped.end(), kept_, position->second);
  position->second = kept_.insert(kept_.end(), {situation, std::move(schedule)});

  // One that has a graph stays. Two are looked at for each newcomer, so the rest cannot pile up.
  for (int left = 2; left > 0 && kept_.size() > kMaxSchedules; --left) {
    const bool stays = replays_->has_graph(*kept_.front().schedule);
    if (!stays) positions_.erase(kept_.front().situation);
    std::list<Kept>& place = stays ? kept_ : dropped;
    place.splice(place.end(), kept_, kept_.begin());
  }
}

}  // namespace ort_triton
