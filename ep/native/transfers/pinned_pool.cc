#include "pinned_pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include <iterator>
#include <thread>

#include "driver.h"

namespace ort_triton::transfers {
namespace {

constexpr size_t kBlockStep = 4096, kSlabStep = 16 << 20;
constexpr unsigned kForEveryContext = 1;

size_t round_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

}  // namespace

char* PinnedPool::Slab::first_gap(size_t bytes) const {
  if (size - used < bytes) return nullptr;
  char* gap = start;
  for (const auto& [block, length] : blocks) {
    if (static_cast<size_t>(block - gap) >= bytes) return gap;
    gap = block + length;
  }
  return static_cast<size_t>(start + size - gap) >= bytes ? gap : nullptr;
}

bool PinnedPool::Slab::pin(cuda::Context context) {
  return pinned_in || succeeds([&] {
           const cuda::Current current(context);
           driver().pin(start, size, kForEveryContext);
           pinned_in = context;
         });
}

void PinnedPool::Slab::unpin() {
  if (!pinned_in) return;
  succeeds([&] {
    const cuda::Current current(pinned_in);
    driver().unpin(start);
  });
  pinned_in = nullptr;
  madvise(start, size, MADV_DOFORK);  // Drivers may keep what they pin from a child.
}

// Never destroyed, since results may be dropped at any point of the exit.
PinnedPool& PinnedPool::instance() {
  static PinnedPool& pool = *new PinnedPool;
  return pool;
}

PinnedPool::PinnedPool() {
  const auto resume = [] { instance().mutex_.unlock(); };
  pthread_atfork([] { instance().prepare_for_fork(); }, resume, resume);
}

char* PinnedPool::take(size_t bytes, size_t limit, cuda::Context context) {
  bytes = round_up(bytes, kBlockStep);
  const std::lock_guard lock(mutex_);
  Slab* best = nullptr;  // The smallest, which leaves the large ones whole for large results.
  for (auto& [start, slab] : slabs_) {
    const bool is_usable = slab.pinned_in || !was_refused_;
    if (is_usable && (!best || slab.size < best->size) && slab.first_gap(bytes)) best = &slab;
  }
  if (!best && !was_refused_) best = add_slab(bytes, limit);
  if (!best) return nullptr;
  if (!best->pin(context)) {
    was_refused_ = true;  // Asking again would cost every run as much as pinning does.
    free_empty_slabs();
    return nullptr;
  }
  char* const block = best->first_gap(bytes);
  best->used += best->blocks[block] = bytes;
  return block;
}

void PinnedPool::give_back(char* block) {
  const std::lock_guard lock(mutex_);
  Slab& slab = std::prev(slabs_.upper_bound(block))->second;
  slab.used -= slab.blocks.extract(block).mapped();
}

void PinnedPool::trim() {
  const std::lock_guard lock(mutex_);
  free_empty_slabs();
  was_refused_ = false;
}

size_t PinnedPool::bytes() {
  const std::lock_guard lock(mutex_);
  return bytes_;
}

PinnedPool::Slab* PinnedPool::add_slab(size_t bytes, size_t limit) {
  const size_t size = round_up(bytes, kSlabStep);
  if (bytes_ + size > limit) {
    // Unpinning waits for the whole GPU, so it is done only if it makes room.
    size_t in_use = 0;
    for (const auto& [start, slab] : slabs_) in_use += slab.blocks.empty() ? 0 : slab.size;
    if (in_use + size > limit) return nullptr;
    free_empty_slabs();
  }
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  madvise(mapped, size, MADV_HUGEPAGE);  // Fewer pages are pinned sooner.
  bytes_ += size;
  char* const start = static_cast<char*>(mapped);
  return &slabs_.emplace(start, Slab{start, size}).first->second;
}

void PinnedPool::free_empty_slabs() {
  for (auto next = slabs_.begin(); next != slabs_.end();) {
    const auto entry = next++;
    if (Slab& slab = entry->second; slab.blocks.empty()) {
      slab.unpin();
      munmap(slab.start, slab.size);
      bytes_ -= slab.size;
      slabs_.erase(entry);
    }
  }
}

void PinnedPool::prepare_for_fork() {
  mutex_.lock();
  while (holds_) std::this_thread::yield();
  free_empty_slabs();
  for (auto& [start, slab] : slabs_) slab.unpin();
}

PinnedPool::Hold::Hold() {
  const std::lock_guard lock(instance().mutex_);
  ++instance().holds_;
}

PinnedPool::Hold::~Hold() { --instance().holds_; }

}  // namespace ort_triton::transfers
