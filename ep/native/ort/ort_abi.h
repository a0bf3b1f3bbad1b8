// The part of ONNX Runtime's C interface that this library uses.
//
// ORT's wheels ship no header. Its ABI only ever grows at the end, so a function is known by its
// position in the OrtApi table. tests/ep/native/test_abi.py checks this file against the real header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ort_triton::ort {

constexpr uint32_t kApiVersion = 18;

struct Allocator;
struct Api;
struct CustomOp;
struct Domain;
struct KernelContext;
struct KernelInfo;
struct Logger;
struct MemoryInfo;
struct SessionOptions;
struct ShapeInfo;
struct Status;
struct TypeInfo;
struct Value;

struct ApiBase {
  const Api* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

constexpr int kStatusFail = 1;
constexpr int kUndefinedType = 0;
constexpr int kVariadic = 2;
constexpr int kArena = 1;
constexpr int kDefaultMemory = 0;
constexpr int kCudaResourceVersion = 3;
constexpr int kUseTf32Resource = 10011;

// X(position, name, result, parameters...)
#define ORT_TRITON_API_FUNCTIONS(X)                                                                \
  X(0, CreateStatus, Status*, int, const char*)                                                    \
  X(2, GetErrorMessage, const char*, const Status*)                                                \
  X(26, CreateCustomOpDomain, Status*, const char*, Domain**)                                      \
  X(27, CustomOpDomain_Add, Status*, Domain*, const CustomOp*)                                     \
  X(28, AddCustomOpDomain, Status*, SessionOptions*, Domain*)                                      \
  X(51, GetTensorMutableData, Status*, const Value*, void**)                                       \
  X(55, CastTypeInfoToTensorInfo, Status*, const TypeInfo*, const ShapeInfo**)                     \
  X(60, GetTensorElementType, Status*, const ShapeInfo*, int*)                                     \
  X(61, GetDimensionsCount, Status*, const ShapeInfo*, size_t*)                                    \
  X(62, GetDimensions, Status*, const ShapeInfo*, int64_t*, size_t)                                \
  X(63, GetSymbolicDimensions, Status*, const ShapeInfo*, const char**, size_t)                    \
  X(65, GetTensorTypeAndShape, Status*, const Value*, ShapeInfo**)                                 \
  X(68, CreateMemoryInfo, Status*, const char*, int, int, int, MemoryInfo**)                       \
  X(75, AllocatorAlloc, Status*, Allocator*, size_t, void**)                                       \
  X(76, AllocatorFree, Status*, Allocator*, void*)                                                 \
  X(77, AllocatorGetInfo, Status*, const Allocator*, const MemoryInfo**)                           \
  X(85, KernelInfoGetAttribute_float, Status*, const KernelInfo*, const char*, float*)             \
  X(86, KernelInfoGetAttribute_int64, Status*, const KernelInfo*, const char*, int64_t*)           \
  X(87, KernelInfoGetAttribute_string, Status*, const KernelInfo*, const char*, char*, size_t*)    \
  X(90, KernelContext_GetInput, Status*, const KernelContext*, size_t, const Value**)              \
  X(91, KernelContext_GetOutput, Status*, KernelContext*, size_t, const int64_t*, size_t, Value**) \
  X(93, ReleaseStatus, void, Status*)                                                              \
  X(94, ReleaseMemoryInfo, void, MemoryInfo*)                                                      \
  X(98, ReleaseTypeInfo, void, TypeInfo*)                                                          \
  X(99, ReleaseTensorTypeAndShapeInfo, void, ShapeInfo*)                                           \
  X(130, AddSessionConfigEntry, Status*, SessionOptions*, const char*, const char*)                \
  X(132, ReleaseAllocator, void, Allocator*)                                                       \
  X(162, KernelInfoGetAttributeArray_float, Status*, const KernelInfo*, const char*, float*,       \
    size_t*)                                                                                       \
  X(163, KernelInfoGetAttributeArray_int64, Status*, const KernelInfo*, const char*, int64_t*,     \
    size_t*)                                                                                       \
  X(193, KernelContext_GetGPUComputeStream, Status*, const KernelContext*, void**)                 \
  X(230, KernelInfo_GetInputCount, Status*, const KernelInfo*, size_t*)                            \
  X(231, KernelInfo_GetOutputCount, Status*, const KernelInfo*, size_t*)                           \
  X(232, KernelInfo_GetInputName, Status*, const KernelInfo*, size_t, char*, size_t*)              \
  X(233, KernelInfo_GetOutputName, Status*, const KernelInfo*, size_t, char*, size_t*)             \
  X(234, KernelInfo_GetInputTypeInfo, Status*, const KernelInfo*, size_t, TypeInfo**)              \
  X(235, KernelInfo_GetOutputTypeInfo, Status*, const KernelInfo*, size_t, TypeInfo**)             \
  X(238, GetSessionConfigEntry, Status*, const SessionOptions*, const char*, char*, size_t*)       \
  X(244, KernelInfo_GetNodeName, Status*, const KernelInfo*, char*, size_t*)                       \
  X(245, KernelInfo_GetLogger, Status*, const KernelInfo*, const Logger**)                         \
  X(249, KernelInfoGetConstantInput_tensor, Status*, const KernelInfo*, size_t, int*,              \
    const Value**)                                                                                 \
  X(253, KernelContext_GetAllocator, Status*, const KernelContext*, const MemoryInfo*,             \
    Allocator**)                                                                                   \
  X(265, KernelContext_GetResource, Status*, const KernelContext*, int, int, void**)               \
  X(277, KernelContext_GetScratchBuffer, Status*, const KernelContext*, const MemoryInfo*, size_t, \
    void**)                                                                                        \
  X(278, KernelInfoGetAllocator, Status*, const KernelInfo*, int, Allocator**)

// Set by RegisterCustomOps, before ORT can call anything else here.
inline const Api* api = nullptr;

#define ORT_TRITON_DECLARE(position, name, result, ...)                    \
  template <typename... Arguments>                                         \
  result name(Arguments... arguments) {                                    \
    using Function = result (*)(__VA_ARGS__);                              \
    return reinterpret_cast<const Function*>(api)[position](arguments...); \
  }
ORT_TRITON_API_FUNCTIONS(ORT_TRITON_DECLARE)
#undef ORT_TRITON_DECLARE

// OrtCustomOp as of kApiVersion. ORT skips the members that are left null.
struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void* kernel);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  Status* (*CreateKernelV2)(const CustomOp*, const Api*, const KernelInfo*, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, KernelContext*);
  void* InferOutputShapeFn;
  void* GetStartVersion;
  void* GetEndVersion;
  void* GetMayInplace;
  void* ReleaseMayInplace;
  void* GetAliasMap;
  void* ReleaseAliasMap;
};

}  // namespace ort_triton::ort
