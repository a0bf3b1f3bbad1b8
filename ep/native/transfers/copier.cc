#include "copier.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <exception>
#include <map>
#include <memory>
#include <mutex>

#include "crew.h"
#include "driver.h"
#include "pinned_pool.h"

namespace ort_triton::transfers {
namespace {

constexpr size_t kBufferBytes = 1 << 20, kMaxRings = 16;

struct Buffer {
  char* data;
  Event crossed;  // Follows the last copy between it and the GPU.
};

// A thread copies to or from one buffer while the bus has the other.
using Ring = std::array<Buffer, 2>;

// The rings of one GPU, which last as long as the process.
class Rings {
 public:
  struct GiveBack {
    void operator()(Ring* ring) const {
      const std::lock_guard lock(rings->mutex_);
      rings->idle_.push_back(ring);
    }
    Rings* rings;
  };
  using Loan = std::unique_ptr<Ring, GiveBack>;

  static Rings& of(cuda::Context context) {
    static std::mutex mutex;
    static auto& all = *new std::map<cuda::Context, Rings>;
    const std::lock_guard lock(mutex);
    return all[context];
  }

  // Null if all are in use, or if the driver pins no more.
  Loan borrow() {
    const std::lock_guard lock(mutex_);
    // They double, so a server has them all early, and no later request waits for the pinning.
    if (idle_.empty() && attempts_ < kMaxRings) {
      for (size_t left = std::max<size_t>(attempts_, 1); left > 0; --left, ++attempts_) {
        succeeds([&] { idle_.push_back(new Ring(create())); });
      }
    }
    if (idle_.empty()) return Loan(nullptr, {this});
    Ring* const ring = idle_.back();
    idle_.pop_back();
    return Loan(ring, {this});
  }

 private:
  static Ring create() {
    constexpr unsigned kWithoutTiming = 2;
    Ring ring;
    driver().allocate_pinned(&ring[0].data, 2 * kBufferBytes, 0);
    ring[1].data = ring[0].data + kBufferBytes;
    for (Buffer& buffer : ring) driver().create_event(&buffer.crossed, kWithoutTiming);
    return ring;
  }

  std::mutex mutex_;
  std::vector<Ring*> idle_;
  size_t attempts_ = 0;
};

// The bus reads memory several times as fast as it does lines that are still in a core's cache.
// `to` is aligned.
void copy_past_cache(char* to, const char* from, size_t bytes) {
  size_t done = 0;
#ifdef __SSE2__
  for (; done + sizeof(__m128i) <= bytes; done += sizeof(__m128i)) {
    const __m128i vector = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done));
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done), vector);
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

bool is_pinned(const void* address) {
  constexpr int kMemoryType = 2, kHost = 1;
  int type = 0;
  void* answer = &type;
  driver().describe(1, &kMemoryType, &answer, address);
  return type == kHost;
}

class Transfer {
 public:
  Transfer(Direction direction, cuda::Context context, cuda::Stream stream)
      : direction_(direction), context_(context), stream_(stream) {}

  void start(const std::vector<Copy>& copies, Division division) {
    const size_t step = std::min(division.piece_bytes, kBufferBytes);
    size_t total = 0;
    for (const auto& [host, gpu, bytes] : copies) {
      if (is_pinned(host)) {
        enqueue({host, gpu, bytes});
        continue;
      }
      for (size_t done = 0; done < bytes; done += step) {
        pieces_.push_back({host + done, gpu + done, std::min(step, bytes - done)});
      }
      total += bytes;
    }
    if (pieces_.empty()) return;
    const size_t threads = std::clamp<size_t>(total / step, 1, division.threads);
    share(threads - 1, [this] { take_part(); });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void take_part() noexcept {
    if (taken_ >= pieces_.size()) return;
    try {
      const cuda::Current current(context_);
      if (const Rings::Loan ring = Rings::of(context_).borrow()) {
        direction_ == Direction::kUpload ? upload_through(*ring) : download_through(*ring);
      } else {
        while (const Copy* piece = next_piece()) enqueue(*piece);  // The driver stages it.
      }
    } catch (const std::exception&) {
      if (!has_failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void upload_through(Ring& ring) {
    for (size_t turn = 0; const Copy* piece = next_piece(); turn ^= 1) {
      driver().wait_for(ring[turn].crossed);
      copy_past_cache(ring[turn].data, piece->host, piece->bytes);
      enqueue_through(ring[turn], *piece);
    }
  }

  void download_through(Ring& ring) {
    for (Buffer& buffer : ring) driver().wait_for(buffer.crossed);  // On another stream.
    const auto fetch_into = [&](Buffer& buffer) {
      const Copy* piece = next_piece();
      if (piece) enqueue_through(buffer, *piece);
      return piece;
    };
    const Copy* piece = fetch_into(ring[0]);
    for (size_t turn = 0; piece; turn ^= 1) {
      const Copy* following = fetch_into(ring[turn ^ 1]);
      driver().wait_for(ring[turn].crossed);
      std::memcpy(piece->host, ring[turn].data, piece->bytes);
      piece = following;
    }
  }

  const Copy* next_piece() {
    const size_t index = taken_++;
    return index < pieces_.size() ? &pieces_[index] : nullptr;
  }

  void enqueue_through(Buffer& buffer, const Copy& piece) {
    enqueue({buffer.data, piece.gpu, piece.bytes});
    driver().record(buffer.crossed, stream_);
  }

  void enqueue(const Copy& copy) {
    if (direction_ == Direction::kUpload) {
      cuda::upload(copy.gpu, copy.host, copy.bytes, stream_);
    } else {
      cuda::download(copy.host, copy.gpu, copy.bytes, stream_);
    }
  }

  const Direction direction_;
  const cuda::Context context_;
  const cuda::Stream stream_;
  std::vector<Copy> pieces_;
  std::atomic<size_t> taken_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr error_;
};

}  // namespace

void copy(Direction direction, const std::vector<Copy>& copies, Division division,
          cuda::Context context, cuda::Stream stream) {
  const cuda::Current current(context);
  const PinnedPool::Hold hold;
  try {
    Transfer(direction, context, stream).start(copies, division);
  } catch (const std::exception&) {
    succeeds([&] { cuda::synchronize(stream); });
    throw;
  }
  cuda::synchronize(stream);
}

}  // namespace ort_triton::transfers
