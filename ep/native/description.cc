#include "description.h"

#include "ort/ort_support.h"
#include "wire.h"

namespace ort_triton {
namespace {

enum AttributeKind { kAbsent, kInt, kFloat, kString, kInts, kFloats };

// ORT's getters are called twice: for the size, and then for the items.
template <typename T, typename Getter>
std::optional<std::vector<T>> read_items(Getter get) {
  size_t size = 0;
  if (!ort::succeeded(get(nullptr, &size))) return std::nullopt;
  std::vector<T> items(size);
  if (size) ort::check(get(items.data(), &size));
  return items;
}

template <typename Getter>
std::optional<std::string> read_text(Getter get) {
  const auto text = read_items<char>(get);
  if (!text) return std::nullopt;
  return std::string(text->begin(), text->end() - !text->empty());  // Less the final zero.
}

// Its name, kind and value, or nothing if the node lacks it.
std::optional<std::string> read_attribute(const Attributes& attributes, const std::string& name) {
  using namespace ort;
  const KernelInfo* const info = attributes.info;
  const std::string key = attributes.prefix + name;
  const auto get_floats = [&](float* to, size_t* size) {
    return KernelInfoGetAttributeArray_float(info, key.c_str(), to, size);
  };
  std::vector<int64_t> integer(1);
  std::vector<float> real(1);
  Writer out;
  out.bytes(name);
  if (const auto text = attributes.text(name)) {
    out.word(kString).bytes(*text);
  } else if (succeeded(KernelInfoGetAttribute_int64(info, key.c_str(), integer.data()))) {
    out.word(kInt).array(integer);
  } else if (succeeded(KernelInfoGetAttribute_float(info, key.c_str(), real.data()))) {
    out.word(kFloat).array(real);
  } else if (const auto integers = attributes.integers(name); !integers.empty()) {
    out.word(kInts).array(integers);
  } else if (const auto reals = read_items<float>(get_floats)) {
    out.word(kFloats).array(*reals);
  } else {
    return std::nullopt;
  }
  return out.message();
}

template <typename GetName, typename GetType>
Declared read_declared(const ort::KernelInfo* info, size_t index, GetName get_name,
                       GetType get_type) {
  using namespace ort;
  TypeInfo* type = nullptr;
  check(get_type(info, index, &type));
  const Owned<TypeInfo> owner(type);
  const ShapeInfo* tensor = nullptr;
  check(CastTypeInfoToTensorInfo(type, &tensor));
  if (!tensor) throw std::runtime_error("only tensors can be its inputs and outputs");

  std::vector<int64_t> words;
  append_type(tensor, words);
  std::vector<const char*> symbols(words.size() - 2);
  check(GetSymbolicDimensions(tensor, symbols.data(), symbols.size()));
  const auto name = [&](char* to, size_t* size) { return get_name(info, index, to, size); };
  Declared declared{read_text(name).value_or(""), {words[0], {words.begin() + 2, words.end()}}, {}};
  for (const char* symbol : symbols) declared.symbols.emplace_back(symbol ? symbol : "");
  return declared;
}

void write(Writer& out, const std::vector<Declared>& values) {
  out.word(static_cast<int64_t>(values.size()));
  for (const auto& [name, type, symbols, constant] : values) {
    std::vector<int64_t> words{type.element, static_cast<int64_t>(type.sizes.size())};
    words.insert(words.end(), type.sizes.begin(), type.sizes.end());
    out.bytes(name).word(constant != nullptr).array(words);
    for (const std::string& symbol : symbols) out.bytes(symbol);
  }
}

}  // namespace

std::optional<std::string> Attributes::text(const std::string& name) const {
  return read_text([&, key = prefix + name](char* to, size_t* size) {
    return ort::KernelInfoGetAttribute_string(info, key.c_str(), to, size);
  });
}

// ORT reads a list of another type as an empty one.
std::vector<int64_t> Attributes::integers(const std::string& name) const {
  const auto get = [&, key = prefix + name](int64_t* to, size_t* size) {
    return ort::KernelInfoGetAttributeArray_int64(info, key.c_str(), to, size);
  };
  return read_items<int64_t>(get).value_or(std::vector<int64_t>());
}

Declared Declared::input(const ort::KernelInfo* info, size_t index) {
  Declared declared = read_declared(
      info, index, [](auto... all) { return ort::KernelInfo_GetInputName(all...); },
      [](auto... all) { return ort::KernelInfo_GetInputTypeInfo(all...); });
  int is_constant = 0;
  ort::check(ort::KernelInfoGetConstantInput_tensor(info, index, &is_constant, &declared.constant));
  if (!is_constant) declared.constant = nullptr;
  return declared;
}

Declared Declared::output(const ort::KernelInfo* info, size_t index) {
  return read_declared(
      info, index, [](auto... all) { return ort::KernelInfo_GetOutputName(all...); },
      [](auto... all) { return ort::KernelInfo_GetOutputTypeInfo(all...); });
}

std::string name_of_node(const ort::KernelInfo* info) {
  const auto get = [&](char* to, size_t* size) {
    return ort::KernelInfo_GetNodeName(info, to, size);
  };
  return read_text(get).value_or("");
}

std::string subject_of(const Op& op, const std::string& name) {
  return op.name + " node '" + name + "'";
}

const void* session_of(const ort::KernelInfo* info) {
  const ort::Logger* logger = nullptr;
  return ort::succeeded(ort::KernelInfo_GetLogger(info, &logger)) ? logger : nullptr;
}

Description::Description(const Op& op, const std::string& name, const Attributes& attributes,
                         const std::vector<Declared>& inputs, const std::vector<Declared>& outputs)
    : subject(subject_of(op, name)), session(session_of(attributes.info)) {
  Writer out, computation;
  computation.bytes(op.domain).bytes(op.name);
  out.bytes(name);
  out.word(static_cast<int64_t>(op.attribute_names.size()));
  for (const std::string& attribute : op.attribute_names) {
    if (const auto found = read_attribute(attributes, attribute)) {
      out.append(*found);
      computation.append(*found);
    } else {
      out.bytes(attribute).word(kAbsent).bytes("");
    }
  }
  write(out, inputs);
  write(out, outputs);
  message = out.message();

  interface.computation = computation.message();
  for (const Declared& input : inputs) {
    interface.inputs.push_back(input.type);
    interface.is_constant.push_back(input.constant != nullptr);
  }
  for (const Declared& output : outputs) interface.output_elements.push_back(output.type.element);
}

}  // namespace ort_triton
