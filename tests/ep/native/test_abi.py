"""ep/native/ort/ort_abi.h says what ONNX Runtime's real header says."""

import os
import re
import subprocess
from pathlib import Path

import pytest

NATIVE = Path(__file__).parents[3] / "ep" / "native" / "ort"

CHECKS = r"""
#include <type_traits>
#include <utility>

#include "core/providers/cuda/cuda_resource.h"
#include "core/session/onnxruntime_c_api.h"
#include "ort_abi.h"

using namespace ort_triton::ort;

// Two functions are called alike if their results and parameters have the same sizes and kinds.
template <typename T>
constexpr int kind() {
  if constexpr (std::is_void_v<T>) return 0;
  else return 100 * std::is_pointer_v<T> + 200 * std::is_floating_point_v<T> + sizeof(T);
}
template <typename Result, typename... Parameters>
std::integer_sequence<int, kind<Result>(), kind<Parameters>()...> kinds(Result (*)(Parameters...));
template <typename Ours, typename Real>
constexpr bool called_alike() {
  if constexpr (std::is_same_v<Ours, void*>) return true;  // A member that is left null.
  else return std::is_same_v<decltype(kinds(Ours{})), decltype(kinds(Real{}))>;
}

#define FUNCTION(position, name, result, ...)                               \
  static_assert(offsetof(OrtApi, name) == position * sizeof(void*), #name); \
  static_assert(called_alike<result (*)(__VA_ARGS__), decltype(OrtApi::name)>(), #name);
ORT_TRITON_API_FUNCTIONS(FUNCTION)

#define MEMBER(Type, name)                                                 \
  static_assert(offsetof(Type, name) == offsetof(Ort##Type, name), #name); \
  static_assert(called_alike<decltype(Type::name), decltype(Ort##Type::name)>(), #name);
static_assert(offsetof(CustomOp, version) == offsetof(OrtCustomOp, version));
"""
CONSTANTS = {
    "kApiVersion": "<= ORT_API_VERSION",
    "kStatusFail": "== ORT_FAIL",
    "kUndefinedType": "== ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED",
    "kVariadic": "== INPUT_OUTPUT_VARIADIC",
    "kArena": "== OrtArenaAllocator",
    "kDefaultMemory": "== OrtMemTypeDefault",
    "kCudaResourceVersion": "<= ORT_CUDA_RESOURCE_VERSION",
    "kUseTf32Resource": "== CudaResource::use_tf32_t",
}


def complaints_about(header, folder):
    if not (include := os.environ.get("ORT_INCLUDE_DIR")):
        pytest.skip("set ORT_INCLUDE_DIR to the folder that has core/session/onnxruntime_c_api.h")
    lines = [CHECKS, *(f"static_assert({name} {fact});" for name, fact in CONSTANTS.items())]
    for struct, members in re.findall(r"struct (\w+) \{(.*?)\n\};", header, re.DOTALL):
        for pointer, unused in re.findall(r"\(\*(\w+)\)|  void\* (\w+);", members):
            lines.append(f"MEMBER({struct}, {pointer or unused})")
    (folder / "ort_abi.h").write_text(header)
    (folder / "check.cc").write_text("\n".join(lines))
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", f"-I{include}"]
    result = subprocess.run([*command, folder / "check.cc"], capture_output=True, text=True)
    return result.stderr if result.returncode else ""


def test_our_declarations_match(tmp_path):
    header = (NATIVE / "ort_abi.h").read_text()
    assert set(re.findall(r"constexpr \w+ (k\w+)", header)) == CONSTANTS.keys()
    assert complaints_about(header, tmp_path) == ""


def test_wrong_declarations_would_be_caught(tmp_path):
    header = (NATIVE / "ort_abi.h").read_text()
    header = header.replace("X(93,", "X(94,").replace("  void* KernelCompute;\n", "")
    header = header.replace("int64_t*, size_t)", "int64_t*, int)").replace("10011", "10012")
    complaints = complaints_about(header, tmp_path)
    for name in ("ReleaseStatus", "KernelDestroy", "GetDimensions", "kUseTf32Resource"):
        assert name in complaints
