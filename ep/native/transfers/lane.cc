// What one run needs to move its arrays, as ep/transfers/ calls it.
#include <utility>

#include "../host.h"
#include "copier.h"
#include "driver.h"
#include "pinned_pool.h"

namespace ort_triton::transfers {
namespace {

class Lane {
 public:
  // Copies go on `borrowed`, or if that is null on a stream that waits for no other.
  Lane(int device, const cuda::Stream* borrowed)
      : context(cuda::primary_context(device)), owns_stream_(!borrowed) {
    constexpr unsigned kNonBlocking = 1;
    const cuda::Current current(context);
    if (borrowed) {
      stream = *borrowed;
    } else {
      driver().create_stream(&stream, kNonBlocking);
    }
  }

  ~Lane() {
    reserve(0);
    succeeds([&] {
      const cuda::Current current(context);
      if (owns_stream_) driver().destroy_stream(stream);
    });
  }

  // Replaces the lane's GPU memory. Null if there is too little.
  void* reserve(size_t bytes) {
    void* const old = std::exchange(memory_, nullptr);
    succeeds([&] {
      const cuda::Current current(context);
      if (old) driver().free_on_gpu(old);
      if (bytes) driver().allocate_on_gpu(&memory_, bytes);
    });
    return memory_;
  }

  const cuda::Context context;
  cuda::Stream stream = nullptr;

 private:
  const bool owns_stream_;
  void* memory_ = nullptr;
};

}  // namespace

ORT_TRITON_EXPORT const char* ort_triton_open_lane(int device, const cuda::Stream* stream,
                                                   void** lane) {
  return error_of([&] { *lane = new Lane(device, stream); });
}

ORT_TRITON_EXPORT void ort_triton_close_lane(void* lane) { delete static_cast<Lane*>(lane); }

ORT_TRITON_EXPORT void* ort_triton_reserve(void* lane, size_t bytes) {
  return static_cast<Lane*>(lane)->reserve(bytes);
}

ORT_TRITON_EXPORT const char* ort_triton_copy(void* handle, Direction direction, const Copy* copies,
                                              size_t count, size_t piece_bytes, size_t threads) {
  const Lane& lane = *static_cast<Lane*>(handle);
  return error_of([&] {
    copy(direction, {copies, copies + count}, {piece_bytes, threads}, lane.context, lane.stream);
  });
}

ORT_TRITON_EXPORT char* ort_triton_take_pinned(void* lane, size_t bytes, size_t limit) {
  return PinnedPool::instance().take(bytes, limit, static_cast<Lane*>(lane)->context);
}

ORT_TRITON_EXPORT void ort_triton_give_back_pinned(char* block) {
  PinnedPool::instance().give_back(block);
}

ORT_TRITON_EXPORT void ort_triton_trim_pinned() { PinnedPool::instance().trim(); }

ORT_TRITON_EXPORT size_t ort_triton_pinned_bytes() { return PinnedPool::instance().bytes(); }

}  // namespace ort_triton::transfers
