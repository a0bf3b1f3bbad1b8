// Copies between host arrays and the GPU, at the speed of the bus.
#pragma once

#include <vector>

#include "../cuda/cuda_driver.h"

namespace ort_triton::transfers {

enum class Direction : int { kUpload, kDownload };

struct Copy {
  char* host;
  char* gpu;
  size_t bytes;
};

// How ordinary memory is divided among threads.
struct Division {
  size_t piece_bytes;
  size_t threads;
};

// Pinned memory goes directly. Any other goes in pieces through pinned buffers, so that the bus
// moves some while threads copy the next. Nothing is under way once this returns or throws.
void copy(Direction direction, const std::vector<Copy>& copies, Division division,
          cuda::Context context, cuda::Stream stream);

}  // namespace ort_triton::transfers
