// What the model says about a node, written for ep/host/nodes.py to read.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "interface.h"
#include "ort/ort_abi.h"

namespace ort_triton {

class Bundle;

// What runs an op's nodes.
enum class Executor { kCuda, kInterpreter, kStaged };

// An op as Python, or a bundle, lists it.
struct Op : ort::CustomOp {
  std::string domain;
  std::string name;
  std::string provider;
  Executor executor;
  std::vector<std::string> attribute_names;  // ORT cannot list a node's attributes.
  const Bundle* bundle;                      // Where its plans are, or null to ask Python.
  std::vector<const Op*> members;            // For a region, the ops that it may hold.
};

// The attributes of an ORT node whose names start with `prefix`.
struct Attributes {
  std::optional<std::string> text(const std::string& name) const;
  std::vector<int64_t> integers(const std::string& name) const;  // Empty if it is absent.

  const ort::KernelInfo* info;
  std::string prefix;
};

// An input or output, as the model declares it.
struct Declared {
  static Declared input(const ort::KernelInfo* info, size_t index);
  static Declared output(const ort::KernelInfo* info, size_t index);

  std::string name;
  TensorType type;
  std::vector<std::string> symbols;  // For each axis.
  const ort::Value* constant = nullptr;
};

std::string name_of_node(const ort::KernelInfo* info);
std::string subject_of(const Op& op, const std::string& name);

// The same for all nodes of one session.
const void* session_of(const ort::KernelInfo* info);

struct Description {
  Description(const Op& op, const std::string& name, const Attributes& attributes,
              const std::vector<Declared>& inputs, const std::vector<Declared>& outputs);

  std::string subject;  // Names the node in errors.
  std::string message;
  Interface interface;
  const void* session;
};

}  // namespace ort_triton
