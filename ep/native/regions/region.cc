#include "region.h"

#include <algorithm>
#include <numeric>

#include "../ort/ort_support.h"

namespace ort_triton {
namespace {

// A member as the node's attributes give it.
struct Listed {
  const Op* op;
  std::string name;
  Attributes attributes;
  std::vector<size_t> inputs, outputs;
};

void require(bool condition) {
  if (!condition) throw std::runtime_error("the region's members do not fit together");
}

std::vector<size_t> numbers(size_t first, size_t count) {
  std::vector<size_t> all(count);
  std::iota(all.begin(), all.end(), first);
  return all;
}

const Op* op_in(const Op& region, const std::string& domain, const std::string& name) {
  for (const Op* op : region.members) {
    if (op->domain == domain && op->name == name) return op;
  }
  throw std::runtime_error("it holds the op '" + name + "' of domain '" + domain +
                           "', which is not registered");
}

std::vector<Listed> list_members(const Op& region, const ort::KernelInfo* info) {
  std::vector<Listed> listed;
  while (true) {
    const std::string label = "member" + std::to_string(listed.size());
    const Attributes facts{info, label + "."};
    const std::optional<std::string> op = facts.text("op");
    if (!op) return listed;
    const std::vector<int64_t> inputs = facts.integers("inputs");
    const std::vector<int64_t> outputs = facts.integers("outputs");
    listed.push_back({op_in(region, facts.text("domain").value_or(""), *op),
                      facts.text("name").value_or(""),
                      {info, label + ":"},
                      {inputs.begin(), inputs.end()},
                      {outputs.begin(), outputs.end()}});
  }
}

Declared inner_value(const ort::KernelInfo* info, size_t number) {
  const Attributes facts{info, "value" + std::to_string(number) + "."};
  const std::vector<int64_t> type = facts.integers("type");
  require(!type.empty());
  Declared declared{facts.text("name").value_or(""), {type[0], {type.begin() + 1, type.end()}}, {}};
  for (size_t axis = 0; axis < declared.type.sizes.size(); ++axis) {
    declared.symbols.push_back(facts.text("symbol" + std::to_string(axis)).value_or(""));
  }
  return declared;
}

// Each value must be made once, before it is read. Returns how many there are.
size_t check_wiring(const std::vector<Listed>& members, size_t input_count, size_t output_count) {
  size_t count = input_count;
  for (const Listed& member : members) count += member.outputs.size();
  require(count >= input_count + output_count);
  std::vector<bool> exists(count);
  std::fill_n(exists.begin(), input_count, true);
  for (const Listed& member : members) {
    for (const size_t value : member.inputs) require(value < count && exists[value]);
    for (const size_t value : member.outputs) {
      require(value < count && !exists[value]);
      exists[value] = true;
    }
  }
  return count;
}

void find_last_uses(Region& region) {
  std::vector<bool> is_needed(region.value_count);
  std::fill_n(is_needed.begin(), region.outer_count(), true);
  for (auto member = region.members.rbegin(); member != region.members.rend(); ++member) {
    for (const auto* values : {&member->inputs, &member->outputs}) {
      for (const size_t value : *values) {
        if (!is_needed[value]) member->last_uses.push_back(value);
        is_needed[value] = true;
      }
    }
  }
}

}  // namespace

Region::Region(const Op& op, const ort::KernelInfo* info, Check check) {
  const std::string name = name_of_node(info);
  subject = subject_of(op, name);
  ort::check(ort::KernelInfo_GetInputCount(info, &input_count));
  ort::check(ort::KernelInfo_GetOutputCount(info, &output_count));
  const Listed itself{
      &op, name, {info, ""}, numbers(0, input_count), numbers(input_count, output_count)};
  const std::vector<Listed> listed =
      op.members.empty() ? std::vector{itself} : list_members(op, info);
  value_count = check_wiring(listed, input_count, output_count);

  const auto declared = [&](const std::vector<size_t>& values) {
    std::vector<Declared> all;
    for (const size_t value : values) {
      all.push_back(value < input_count     ? Declared::input(info, value)
                    : value < outer_count() ? Declared::output(info, value - input_count)
                                            : inner_value(info, value));
    }
    return all;
  };
  for (const Listed& each : listed) {
    ort::blaming(subject_of(*each.op, each.name), [&] {
      Description description(*each.op, each.name, each.attributes, declared(each.inputs),
                              declared(each.outputs));
      check(*each.op, description);
      auto layer = std::make_unique<Layer>(*each.op, std::move(description));
      members.push_back({std::move(layer), each.inputs, each.outputs, {}});
    });
  }
  find_last_uses(*this);

  // An override of a weight need not have the shape that the model declares.
  for (const Declared& input : declared(itself.inputs)) {
    std::vector<int64_t>& type = constant_types.emplace_back();
    if (input.constant) ort::append_type(input.constant, type);
  }
}

}  // namespace ort_triton
