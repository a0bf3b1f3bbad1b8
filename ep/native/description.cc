#include "description.h"

#include <optional>

#include "ort_support.h"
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
std::optional<std::string> read_attribute(const ort::KernelInfo* info, const char* name) {
  using namespace ort;
  const auto get_string = [&](char* to, size_t* size) {
    return KernelInfoGetAttribute_string(info, name, to, size);
  };
  const auto get_ints = [&](int64_t* to, size_t* size) {
    return KernelInfoGetAttributeArray_int64(info, name, to, size);
  };
  const auto get_floats = [&](float* to, size_t* size) {
    return KernelInfoGetAttributeArray_float(info, name, to, size);
  };
  std::vector<int64_t> integer(1);
  std::vector<float> real(1);
  Writer out;
  out.bytes(name);
  if (const auto text = read_text(get_string)) {
    out.word(kString).bytes(*text);
  } else if (succeeded(KernelInfoGetAttribute_int64(info, name, integer.data()))) {
    out.word(kInt).array(integer);
  } else if (succeeded(KernelInfoGetAttribute_float(info, name, real.data()))) {
    out.word(kFloat).array(real);
  } else if (const auto integers = read_items<int64_t>(get_ints); integers && !integers->empty()) {
    out.word(kInts).array(*integers);  // ORT reads a list of another type as an empty one.
  } else if (const auto reals = read_items<float>(get_floats)) {
    out.word(kFloats).array(*reals);
  } else {
    return std::nullopt;
  }
  return out.message();
}

void add_value(Writer& out, Interface& interface, const ort::KernelInfo* info, size_t index,
               bool is_input) {
  using namespace ort;
  const auto get_name = [&](char* to, size_t* size) {
    return is_input ? KernelInfo_GetInputName(info, index, to, size)
                    : KernelInfo_GetOutputName(info, index, to, size);
  };
  TypeInfo* type = nullptr;
  check(is_input ? KernelInfo_GetInputTypeInfo(info, index, &type)
                 : KernelInfo_GetOutputTypeInfo(info, index, &type));
  const Owned<TypeInfo> owner(type);
  const ShapeInfo* tensor = nullptr;
  check(CastTypeInfoToTensorInfo(type, &tensor));
  if (!tensor) throw std::runtime_error("only tensors can be its inputs and outputs");

  std::vector<int64_t> words;
  append_type(tensor, words);
  std::vector<const char*> symbols(words.size() - 2);
  check(GetSymbolicDimensions(tensor, symbols.data(), symbols.size()));
  int is_constant = 0;
  const Value* constant = nullptr;
  if (is_input) check(KernelInfoGetConstantInput_tensor(info, index, &is_constant, &constant));

  out.bytes(read_text(get_name).value_or("")).word(is_constant).array(words);
  for (const char* symbol : symbols) out.bytes(symbol ? symbol : "");
  if (is_input) {
    interface.inputs.push_back({words[0], {words.begin() + 2, words.end()}});
    interface.is_constant.push_back(is_constant != 0);
  } else {
    interface.output_elements.push_back(words[0]);
  }
}

}  // namespace

Description::Description(const Op& op, const ort::KernelInfo* info) {
  using namespace ort;
  const auto get_name = [&](char* to, size_t* size) {
    return KernelInfo_GetNodeName(info, to, size);
  };
  const std::string name = read_text(get_name).value_or("");
  subject = op.name + " node '" + name + "'";
  const Logger* logger = nullptr;
  if (succeeded(KernelInfo_GetLogger(info, &logger))) session = logger;
  size_t input_count = 0, output_count = 0;
  check(KernelInfo_GetInputCount(info, &input_count));
  check(KernelInfo_GetOutputCount(info, &output_count));

  Writer out, computation;
  computation.bytes(op.domain).bytes(op.name);
  out.bytes(name);
  out.word(static_cast<int64_t>(op.attribute_names.size()));
  for (const std::string& attribute : op.attribute_names) {
    if (const auto found = read_attribute(info, attribute.c_str())) {
      out.append(*found);
      computation.append(*found);
    } else {
      out.bytes(attribute).word(kAbsent).bytes("");
    }
  }
  interface.computation = computation.message();
  out.word(static_cast<int64_t>(input_count));
  for (size_t i = 0; i < input_count; ++i) add_value(out, interface, info, i, true);
  out.word(static_cast<int64_t>(output_count));
  for (size_t i = 0; i < output_count; ++i) add_value(out, interface, info, i, false);
  message = out.message();
}

}  // namespace ort_triton
