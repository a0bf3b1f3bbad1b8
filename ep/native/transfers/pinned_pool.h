// Pinned memory for results, cut from slabs because pinning takes longer than many copies.
//
// A slab is a private mapping of ours, so that a forked child inherits its results as it does any
// array. A fork may also move such pages under the GPU, so slabs are unpinned before one, and each
// is pinned again when it is next used.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "../cuda/cuda_driver.h"

namespace ort_triton::transfers {

class PinnedPool {
 public:
  static PinnedPool& instance();

  // Null if the slabs would come to more than `limit` bytes, or if the driver pins no more.
  char* take(size_t bytes, size_t limit, cuda::Context context);
  void give_back(char* block);

  // Frees the slabs that hold no result.
  void trim();

  size_t bytes();

  // What is pinned stays so while this lives.
  class Hold {
   public:
    Hold();
    ~Hold();
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;
  };

 private:
  struct Slab {
    char* start;
    size_t size;
    cuda::Context pinned_in = nullptr;
    std::map<char*, size_t> blocks = {};
    size_t used = 0;

    char* first_gap(size_t bytes) const;
    bool pin(cuda::Context context);
    void unpin();
  };

  PinnedPool();
  Slab* add_slab(size_t bytes, size_t limit);
  void free_empty_slabs();
  void prepare_for_fork();

  std::mutex mutex_;
  std::map<char*, Slab> slabs_;
  size_t bytes_ = 0;
  bool was_refused_ = false;
  std::atomic<int> holds_ = 0;
};

}  // namespace ort_triton::transfers
