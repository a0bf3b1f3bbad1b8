// A session's CUDA graphs: one for each schedule and stream that has earned it, within a bound.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "schedule.h"

namespace ort_triton {

// Any thread may call it. No lock is held while the driver works.
class Replays {
 public:
  // `capacity` is in launches, since a graph's memory grows with those.
  explicit Replays(size_t capacity) : room_(capacity), capacity_(capacity) {}

  // For a node that is being created.
  static std::shared_ptr<Replays> of_session(const void* session);

  // Returns false if it has launched nothing, which the caller must then do. `turn` counts the runs
  // of the schedule's node, with any shapes.
  bool replay(const Schedule& schedule, const Addresses& addresses, cuda::Stream stream,
              int64_t turn);

  bool has_graph(const Schedule& schedule);

  // Must be called before a schedule is destroyed.
  void forget(const Schedule& schedule);

  size_t graph_count();
  int64_t replay_count() const { return replay_count_; }

  // Why the driver last refused a graph. Empty if it never has.
  std::string failure();

 private:
  class Recording;

  // A schedule on one stream. CUDA would make two streams that shared a graph take turns.
  struct Track {
    std::shared_ptr<Recording> recording;
    std::list<Track*>::iterator position;  // In `recorded_`, if it has a recording.
    uint64_t last_run = 0;
    uint64_t first_run = 0, runs = 0;  // Its recent ones without a graph, since it last asked.
    int64_t first_turn = 0;
    bool is_refused = false;
  };

  // Destroyed once the lock is released.
  using Dropped = std::vector<std::shared_ptr<Recording>>;

  std::shared_ptr<Recording> recording_for(const Schedule& schedule, cuda::Stream stream,
                                           int64_t turn);
  bool make_room(size_t cost, Track& track, Dropped& dropped);
  void drop(Track& track, Dropped& dropped);
  void refuse(const Schedule& schedule, cuda::Stream stream, const char* reason);

  std::mutex mutex_;
  std::map<const Schedule*, std::map<cuda::Stream, Track>> tracks_;
  std::list<Track*> recorded_;  // The one that ran longest ago is first.
  size_t room_;
  const size_t capacity_;
  uint64_t clock_ = 0;  // Counts runs.
  std::string failure_;
  std::atomic<int64_t> replay_count_{0};
};

}  // namespace ort_triton
