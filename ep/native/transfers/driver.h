// The driver's functions for memory, streams and events. They act on the current context.
#pragma once

#include "../cuda/cuda_driver.h"
#include "../cuda/cuda_entry.h"

namespace ort_triton::transfers {

using Event = struct OpaqueEvent*;

struct Driver {
  cuda::Entry<void**, size_t> allocate_on_gpu{"cuMemAlloc_v2"};
  cuda::Entry<void*> free_on_gpu{"cuMemFree_v2"};
  cuda::Entry<char**, size_t, unsigned> allocate_pinned{"cuMemHostAlloc"};
  cuda::Entry<void*, size_t, unsigned> pin{"cuMemHostRegister_v2"};
  cuda::Entry<void*> unpin{"cuMemHostUnregister"};
  cuda::Entry<unsigned, const int*, void**, const void*> describe{"cuPointerGetAttributes"};
  cuda::Entry<cuda::Stream*, unsigned> create_stream{"cuStreamCreate"};
  cuda::Entry<cuda::Stream> destroy_stream{"cuStreamDestroy_v2"};
  cuda::Entry<Event*, unsigned> create_event{"cuEventCreate"};
  cuda::Entry<Event, cuda::Stream> record{"cuEventRecord"};
  cuda::Entry<Event> wait_for{"cuEventSynchronize"};
};

inline const Driver& driver() {
  static const Driver instance;
  return instance;
}

// For calls whose failure leaves another way, or nothing to be done.
template <typename Body>
bool succeeds(Body&& body) {
  try {
    body();
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

}  // namespace ort_triton::transfers
