// ORT's statuses and handles in C++ terms: exceptions and ownership.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "ort_abi.h"

namespace ort_triton::ort {

inline bool succeeded(Status* status) {
  if (status) ReleaseStatus(status);
  return !status;
}

inline void check(Status* status) {
  if (!status) return;
  std::runtime_error error(GetErrorMessage(status));
  ReleaseStatus(status);
  throw error;
}

// An error whose message starts with the node that it is about.
struct NodeError : std::runtime_error {
  using runtime_error::runtime_error;
};

// Runs `body`. Its errors are those of `subject`, unless they name a node already.
template <typename Body>
auto blaming(const std::string& subject, Body&& body) {
  try {
    return body();
  } catch (const NodeError&) {
    throw;
  } catch (const std::exception& error) {
    throw NodeError(subject + ": " + error.what());
  }
}

// Runs `body` for ORT, which expects a status where C++ would throw.
template <typename Body>
Status* guarded(const std::string& subject, Body&& body) noexcept {
  try {
    blaming(subject, body);
    return nullptr;
  } catch (const std::exception& error) {
    return CreateStatus(kStatusFail, error.what());
  }
}

struct Release {
  void operator()(Allocator* allocator) const { ReleaseAllocator(allocator); }
  void operator()(MemoryInfo* info) const { ReleaseMemoryInfo(info); }
  void operator()(ShapeInfo* info) const { ReleaseTensorTypeAndShapeInfo(info); }
  void operator()(TypeInfo* info) const { ReleaseTypeInfo(info); }
};

template <typename T>
using Owned = std::unique_ptr<T, Release>;

// Appends the element type, the rank and then the dimensions.
inline void append_type(const ShapeInfo* info, std::vector<int64_t>& words) {
  int element_type = 0;
  size_t rank = 0;
  check(GetTensorElementType(info, &element_type));
  check(GetDimensionsCount(info, &rank));
  words.push_back(element_type);
  words.push_back(static_cast<int64_t>(rank));
  words.resize(words.size() + rank);
  check(GetDimensions(info, words.data() + words.size() - rank, rank));
}

inline void append_type(const Value* value, std::vector<int64_t>& words) {
  ShapeInfo* info = nullptr;
  check(GetTensorTypeAndShape(value, &info));
  append_type(Owned<ShapeInfo>(info).get(), words);
}

inline void* data_of(const Value* value) {
  void* data = nullptr;
  check(GetTensorMutableData(value, &data));
  return data;
}

}  // namespace ort_triton::ort
