"""The library declares the CUDA driver's structs and functions as the real header does."""

import os
import re
import subprocess
from pathlib import Path

import triton

NATIVE = Path(__file__).parents[3] / "ep" / "native" / "cuda"
INCLUDE = Path(triton.__file__).parent / "backends" / "nvidia" / "include"

CHECKS = r"""
#include <cuda.h>

#include <cstddef>
#include <type_traits>
#include <utility>

#include "cuda_abi.h"
#include "cuda_driver.h"

using namespace ort_triton::cuda;

// Addresses on the GPU are integers to the driver, so only sizes are compared.
template <typename... Parameters>
std::index_sequence<sizeof(Parameters)...> sizes(CUresult (*)(Parameters...));
template <typename Real, typename... Ours>
constexpr bool called_alike = std::is_same_v<Real, std::index_sequence<sizeof(Ours)...>>;

#define MEMBER(Ours, Real, ours, real)                               \
  static_assert(sizeof(Ours) == sizeof(Real), #Ours);                \
  static_assert(offsetof(Ours, ours) == offsetof(Real, real), #ours);
"""
CONSTANTS = {
    "kMaxDynamicSharedBytes": "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES",
    "kProgrammaticStreamSerialization": "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION",
    "kPromoteTo128Bytes": "CU_TENSOR_MAP_L2_PROMOTION_L2_128B",
    "kNotCapturing": "CU_STREAM_CAPTURE_STATUS_NONE",
    "kRelaxedCapture": "CU_STREAM_CAPTURE_MODE_RELAXED",
    "kProgrammaticPort": "CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC",
    "kProgrammaticDependency": "CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC",
}
SHAPE = "grid:gridDimX block:blockDimX shared_bytes:sharedMemBytes"
STRUCTS = {
    ("LaunchAttribute", "CUlaunchAttribute"): "id:id value:value",
    ("LaunchConfig", "CUlaunchConfig"): f"""{SHAPE} stream:hStream attributes:attrs
        attribute_count:numAttrs""",
    ("KernelNodeParameters", "CUDA_KERNEL_NODE_PARAMS_v2"): f"""{SHAPE} function:func
        parameters:kernelParams extra:extra kernel:kern context:ctx""",
    ("EdgeData", "CUgraphEdgeData"): "from_port:from_port to_port:to_port type:type",
}


def complaints_about(header, source, folder):
    lines = [CHECKS, *(f"static_assert({ours} == {real});" for ours, real in CONSTANTS.items())]
    for (ours, real), members in STRUCTS.items():
        lines += [f"MEMBER({ours}, {real}, {pair.replace(':', ', ')})" for pair in members.split()]
    for parameters, name in re.findall(r'Entry<([^<>]*)> ?\w*\{\s*"(\w+)"', source):
        # The header makes a macro of each name that has a newer version.
        lines += [f"#ifdef {name}", f"#error {name} is outdated", "#endif"]
        lines.append(
            f'static_assert(called_alike<decltype(sizes({name})), {parameters}>, "{name}");'
        )
    (folder / "cuda_abi.h").write_text(header)
    (folder / "check.cc").write_text("\n".join(lines))
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", folder / "check.cc"]
    result = subprocess.run([*command, f"-I{INCLUDE}", f"-I{NATIVE}"], capture_output=True)
    return result.stderr.decode() if result.returncode else ""


def declarations():
    sources = (NATIVE / name for name in ("cuda_driver.cc", "cuda_graph.cc"))
    return (NATIVE / "cuda_abi.h").read_text(), "".join(path.read_text() for path in sources)


def test_our_declarations_match(tmp_path):
    header, source = declarations()
    assert set(re.findall(r"constexpr [\w ]+ (k\w+)", header)) == CONSTANTS.keys()
    assert re.findall(r"struct (\w+)", header) == [ours for ours, _ in STRUCTS]
    assert complaints_about(header, source, tmp_path) == ""


def test_wrong_declarations_would_be_caught(tmp_path):
    header, source = declarations()
    header = header.replace("from_port, to_port", "to_port, from_port").replace("= 2;", "= 3;")
    source = source.replace("KernelNode_v2", "KernelNode").replace("**, unsigned>", "**, size_t>")
    complaints = complaints_about(header, source, tmp_path)
    for name in ("from_port", "kRelaxedCapture", "cuGraphAddKernelNode is outdated", "GraphCreate"):
        assert name in complaints
