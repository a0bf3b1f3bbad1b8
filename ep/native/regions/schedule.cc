#include "schedule.h"

#include <algorithm>

#include "../cuda/nvtx.h"
#include "../ort/ort_support.h"
#include "workspace.h"

namespace ort_triton {
namespace {

struct Value {
  int64_t element = 0;
  const int64_t* sizes = nullptr;
  size_t rank = 0;
  bool is_aligned = true;
  Workspace::Span span;  // Of an inner value.

  size_t bytes() const { return bytes_of(element, sizes, rank); }
};

// All of a region's values, with what the situation says of them.
std::vector<Value> values_in(const Region& region, const Situation& situation) {
  std::vector<Value> values(region.value_count);
  const int64_t* word = situation.data() + kFirstInputWord;
  for (size_t i = 0; i < region.input_count; ++i) {
    const std::vector<int64_t>& constant = region.constant_types[i];
    const int64_t* const type = constant.empty() ? word : constant.data();
    values[i] = {type[0], type + 2, static_cast<size_t>(type[1]), true, {}};
    if (constant.empty()) word += 2 + values[i].rank;
  }
  while (word != situation.data() + situation.size()) values[*word++].is_aligned = false;
  return values;
}

void append_signature(const Region::Member& member, const std::vector<Value>& values,
                      Signature& signature) {
  for (const size_t number : member.inputs) {
    const Value& input = values[number];
    signature.push_back(input.element);
    signature.push_back(static_cast<int64_t>(input.rank));
    signature.insert(signature.end(), input.sizes, input.sizes + input.rank);
    signature.push_back(input.is_aligned);
  }
  for (const size_t number : member.outputs) signature.push_back(values[number].is_aligned);
}

// Errors and profiles name the member.
template <typename Body>
void on_behalf_of(const Region::Member& member, Body&& body) {
  const nvtx::Range range(member.subject());
  ort::blaming(member.subject(), body);
}

}  // namespace

Schedule::Schedule(const Region& region, const Situation& situation)
    : region_(region), output_shapes_(region.output_count), sharers_(region.input_count) {
  const size_t outer_count = region.outer_count();
  std::vector<Value> values = values_in(region, situation);
  Signature signature(situation.begin(), situation.begin() + kFirstInputWord);
  Workspace workspace;

  const auto add_step = [&](const Region::Member& member) {
    signature.resize(kFirstInputWord);
    append_signature(member, values, signature);
    std::shared_ptr<const Plan> plan = member.layer->plan_for(signature);
    launch_count_ += plan->size();
    is_provisional_ |= plan->is_provisional();

    for (size_t i = 0; i < member.outputs.size(); ++i) {
      const size_t number = member.outputs[i];
      const std::vector<int64_t>& shape = plan->output_shapes()[i];
      Value& output = values[number];
      output.element = member.layer->description().interface.output_elements[i];
      output.sizes = shape.data();
      output.rank = shape.size();
      if (number < outer_count) {
        output_shapes_[number - region.input_count] = &shape;
      } else {
        output.span = workspace.take(output.bytes());
      }
    }
    for (const size_t number : member.inputs) {
      if (number < region.input_count) sharers_[number].reset();  // It would see the new rows.
    }
    for (const auto& [output, input] : plan->in_place()) {
      const size_t to = member.outputs[output], from = member.inputs[input];
      const bool is_outer = from < region.input_count && to < outer_count;
      const bool is_alone = std::count(member.inputs.begin(), member.inputs.end(), from) == 1;
      if (is_outer && is_alone && values[from].bytes() == values[to].bytes()) {
        sharers_[from] = to - region.input_count;
      }
    }
    const Workspace::Span scratch = workspace.take(plan->scratch_bytes());

    const size_t first = places_.size();
    for (const auto* numbers : {&member.inputs, &member.outputs}) {
      for (const size_t number : *numbers) {
        places_.push_back({std::min(number, outer_count), values[number].span.offset});
      }
    }
    places_.push_back({outer_count, scratch.offset});
    steps_.push_back({std::move(plan), first, places_.size()});

    // A launch that overlaps the one before it waits for that one before it writes anything.
    workspace.give_back(scratch);
    for (const size_t number : member.last_uses) workspace.give_back(values[number].span);
  };

  steps_.reserve(region.members.size());
  for (const Region::Member& member : region.members) {
    on_behalf_of(member, [&] { add_step(member); });
  }
  workspace_bytes_ = workspace.peak();
}

bool Schedule::has_moved(size_t step, const Addresses& before, const Addresses& now) const {
  const auto differs = [&](const Place& place) { return before[place.base] != now[place.base]; };
  const size_t end = steps_[step].end - (plan(step).scratch_bytes() == 0);
  return std::any_of(places_.begin() + steps_[step].first, places_.begin() + end, differs);
}

Buffers Schedule::buffers(size_t step, const Addresses& addresses,
                          std::vector<void*>& storage) const {
  storage.clear();
  for (size_t i = steps_[step].first; i < steps_[step].end; ++i) {
    storage.push_back(static_cast<char*>(addresses[places_[i].base]) + places_[i].offset);
  }
  return {storage.data(), storage.data() + region_.members[step].inputs.size(), &storage.back()};
}

void Schedule::launch(const Addresses& addresses, cuda::Stream stream) const {
  std::vector<void*> storage;
  storage.reserve(16);
  for (size_t step = 0; step < size(); ++step) {
    on_behalf_of(region_.members[step],
                 [&] { plan(step).launch(buffers(step, addresses, storage), stream); });
  }
}

}  // namespace ort_triton
