// The CUDA driver, loaded on first use so that the library builds and loads without CUDA.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace ort_triton::cuda {

using Context = struct OpaqueContext*;
using Function = struct OpaqueFunction*;
using Stream = void*;

struct Kernel {
  std::string_view digest;
  std::string_view name;
  std::function<std::string()> cubin;  // Called only if the kernel is not loaded yet.
  unsigned shared_bytes;
};

struct LaunchShape {
  std::array<unsigned, 3> grid;
  unsigned threads;
  unsigned shared_bytes;
  bool overlaps;  // May start before the launch ahead of it has finished.
};

struct Launch {
  Function function;
  LaunchShape shape;
  void** parameters;
};

struct Gpu {
  std::string name;
  int64_t capability;  // Compute capability times ten.
  int64_t shared_bytes;
};

// Zero if there is no driver, or none that works.
int device_count();
Gpu gpu_at(int device);

// How TMA sees a tensor, apart from its address.
struct MapLayout {
  static constexpr size_t kMaxRank = 5;
  struct Axis {
    uint64_t size, stride_bytes;
    unsigned block, step;
  };
  unsigned element_type, swizzle;
  std::vector<Axis> axes;  // Innermost first.
};

struct alignas(128) TensorMap {
  uint64_t words[16];
};

void encode(TensorMap* map, const MapLayout& layout, int64_t address);

Context context_of(Stream stream);
Context primary_context(int device);

// Unlike its address, a context's id is never reused. Null stands for the current context.
unsigned long long id_of(Context context);

// Makes a context current while it lives. ORT may call us on a thread that has none.
class Current {
 public:
  explicit Current(Context context);
  ~Current();
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;

 private:
  bool pushed_ = false;
};

// Lets this thread load kernels while another captures a stream.
void ignore_captures();

// These act on the current context.
int current_device();
Function load(const Kernel& kernel);
void launch(const Launch& launch, Stream stream);

inline Stream stream_of_this_thread() { return reinterpret_cast<Stream>(2); }
void upload(void* to, const void* from, size_t bytes, Stream stream);
void download(void* to, const void* from, size_t bytes, Stream stream);
void copy(void* to, const void* from, size_t bytes, Stream stream);  // Either may be pinned.
void synchronize(Stream stream);

}  // namespace ort_triton::cuda
