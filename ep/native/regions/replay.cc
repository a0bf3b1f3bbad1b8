#include "replay.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "../cuda/cuda_graph.h"
#include "../cuda/nvtx.h"
#include "../host.h"

namespace ort_triton {
namespace {

// Fewer are launched as fast one by one.
constexpr size_t kMinLaunches = 4;

// A session has at most 256 graphs, and fewer large ones.
constexpr size_t kCapacity = 8192, kMinCost = 32;

// A graph holds memory, and building it costs what several replays save. So only the first few come
// at a schedule's third run. Later ones take 8 of the node's recent runs, which a rare shape never
// has. With no room left, a schedule takes the place of graphs that were idle all through 16 of its
// own runs, so shapes that merely take turns displace nothing.
constexpr size_t kFirstGraphs = 8;
constexpr uint64_t kRunsAtFirst = 3, kRunsLater = 8, kRunsToDisplace = 16;
constexpr int64_t kRecentTurns = 4096;

// What Python has chosen for the session that this thread is creating.
thread_local const std::shared_ptr<Replays>* chosen = nullptr;

}  // namespace

// A graph, and the addresses that it last ran with.
class Replays::Recording {
 public:
  explicit Recording(size_t cost) : cost(cost) {}

  // False if another thread, which has the same stream, is at it.
  bool launch(const Schedule& schedule, const Addresses& addresses, cuda::Stream stream) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || is_broken_) return false;
    is_broken_ = true;  // Until it is whole again.
    if (addresses != addresses_) bind(schedule, addresses);
    graph_->launch(stream);
    is_broken_ = false;
    return true;
  }

  const size_t cost;

 private:
  void bind(const Schedule& schedule, const Addresses& addresses) {
    const bool is_new = !graph_;
    if (is_new) graph_.emplace();
    std::vector<void*> storage;
    for (size_t step = 0, end = 0; step < schedule.size(); ++step) {
      const Plan& plan = schedule.plan(step);
      const size_t first = std::exchange(end, end + plan.size());
      if (!is_new && !schedule.has_moved(step, addresses_, addresses)) continue;
      const Buffers buffers = schedule.buffers(step, addresses, storage);
      for (size_t i = 0; i < plan.size(); ++i) {
        const cuda::Launch launch = plan.bind(i, buffers);
        is_new ? graph_->append(launch) : graph_->replace(first + i, launch);
      }
    }
    if (is_new) graph_->instantiate();
    addresses_ = addresses;
  }

  std::mutex mutex_;
  std::optional<cuda::Graph> graph_;
  Addresses addresses_;
  bool is_broken_ = false;
};

std::shared_ptr<Replays> Replays::of_session(const void* session) {
  if (chosen) return *chosen;
  static std::mutex mutex;
  static auto& known = *new std::map<const void*, std::weak_ptr<Replays>>;
  const std::lock_guard lock(mutex);
  if (const auto replays = known[session].lock()) return replays;
  for (auto each = known.begin(); each != known.end();) {
    each = each->second.expired() ? known.erase(each) : std::next(each);
  }
  const auto replays = std::make_shared<Replays>(kCapacity);
  known[session] = replays;
  return replays;
}

bool Replays::replay(const Schedule& schedule, const Addresses& addresses, cuda::Stream stream,
                     int64_t turn) {
  const size_t launches = schedule.launch_count();
  if (launches < kMinLaunches || launches > capacity_) return false;
  if (nvtx::is_profiled()) return false;  // A profiler is to see which layer made each launch.
  try {
    if (cuda::is_capturing(stream)) return false;
    const std::shared_ptr<Recording> recording = recording_for(schedule, stream, turn);
    if (!recording || !recording->launch(schedule, addresses, stream)) return false;
  } catch (const std::runtime_error& error) {
    refuse(schedule, stream, error.what());
    return false;
  }
  replay_count_.fetch_add(1, std::memory_order_relaxed);
  launch_count.fetch_add(static_cast<int64_t>(launches), std::memory_order_relaxed);
  return true;
}

std::shared_ptr<Replays::Recording> Replays::recording_for(const Schedule& schedule,
                                                           cuda::Stream stream, int64_t turn) {
  Dropped dropped;
  const std::lock_guard lock(mutex_);
  Track& track = tracks_[&schedule][stream];
  track.last_run = ++clock_;
  if (track.recording) {
    recorded_.splice(recorded_.end(), recorded_, track.position);
    return track.recording;
  }
  if (turn - track.first_turn > kRecentTurns) track.runs = 0;
  if (track.runs++ == 0) track.first_run = clock_, track.first_turn = turn;
  const uint64_t needed = recorded_.size() < kFirstGraphs ? kRunsAtFirst : kRunsLater;
  const size_t cost = std::max(schedule.launch_count(), kMinCost);
  if (track.is_refused || track.runs < needed || !make_room(cost, track, dropped)) return {};
  track.recording = std::make_shared<Recording>(cost);
  track.position = recorded_.insert(recorded_.end(), &track);
  track.runs = 0;
  room_ -= cost;
  return track.recording;
}

bool Replays::make_room(size_t cost, Track& track, Dropped& dropped) {
  if (room_ >= cost) return true;
  if (track.runs < kRunsToDisplace) return false;
  track.runs = 0;
  size_t room = room_;
  for (auto idle = recorded_.begin(); room < cost; room += (*idle++)->recording->cost) {
    if (idle == recorded_.end() || (*idle)->last_run > track.first_run) return false;
  }
  while (room_ < cost) drop(*recorded_.front(), dropped);
  return true;
}

void Replays::drop(Track& track, Dropped& dropped) {
  if (!track.recording) return;
  room_ += track.recording->cost;
  recorded_.erase(track.position);
  dropped.push_back(std::move(track.recording));
}

void Replays::refuse(const Schedule& schedule, cuda::Stream stream, const char* reason) {
  Dropped dropped;
  const std::lock_guard lock(mutex_);
  Track& track = tracks_[&schedule][stream];
  drop(track, dropped);
  track.is_refused = true;
  failure_ = reason;
}

bool Replays::has_graph(const Schedule& schedule) {
  const std::lock_guard lock(mutex_);
  const auto found = tracks_.find(&schedule);
  const auto is_recorded = [](const auto& each) { return each.second.recording != nullptr; };
  return found != tracks_.end() &&
         std::any_of(found->second.begin(), found->second.end(), is_recorded);
}

void Replays::forget(const Schedule& schedule) {
  Dropped dropped;
  const std::lock_guard lock(mutex_);
  if (auto forgotten = tracks_.extract(&schedule)) {
    for (auto& [stream, track] : forgotten.mapped()) drop(track, dropped);
  }
}

size_t Replays::graph_count() {
  const std::lock_guard lock(mutex_);
  return recorded_.size();
}

std::string Replays::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

// For ep/graphs/replays.py.

using Handle = const std::shared_ptr<Replays>*;

ORT_TRITON_EXPORT Handle ort_triton_create_replays(size_t capacity) {
  return new auto(std::make_shared<Replays>(std::min(capacity, kCapacity)));
}

ORT_TRITON_EXPORT void ort_triton_release_replays(Handle replays) { delete replays; }

ORT_TRITON_EXPORT void ort_triton_choose_replays(Handle replays) { chosen = replays; }

ORT_TRITON_EXPORT size_t ort_triton_graph_count(Handle replays) {
  return (*replays)->graph_count();
}

ORT_TRITON_EXPORT int64_t ort_triton_replay_count(Handle replays) {
  return (*replays)->replay_count();
}

ORT_TRITON_EXPORT const char* ort_triton_graph_failure(Handle replays) {
  thread_local std::string text;
  return (text = (*replays)->failure()).c_str();
}

}  // namespace ort_triton
