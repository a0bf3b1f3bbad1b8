// What the model says about a node, written for ep/host/nodes.py to read.
#pragma once

#include <string>
#include <vector>

#include "interface.h"
#include "ort_abi.h"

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
};

struct Description {
  Description(const Op& op, const ort::KernelInfo* info);

  std::string subject;  // Names the node in errors.
  std::string message;
  Interface interface;
  const void* session = nullptr;  // The same for all nodes of one session.
};

}  // namespace ort_triton
