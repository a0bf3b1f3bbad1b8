// One node of a session: makes a schedule once for each situation, and then only launches.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "../ort/ort_support.h"
#include "region.h"
#include "replay.h"
#include "schedule.h"

namespace ort_triton {

class Node {
 public:
  Node(const Op& op, const ort::KernelInfo* info, Region region);

  const std::string& subject() const { return region_.subject; }

  // May be called from several threads at once.
  void compute(ort::KernelContext* context);

 private:
  struct Kept {
    Situation situation;
    std::shared_ptr<const Schedule> schedule;
  };

  void run_on_stream(ort::KernelContext* context, Situation situation, cuda::Stream stream);
  void run_staged(ort::KernelContext* context);

  // Appends their types to the situation.
  std::vector<const ort::Value*> inputs_of(ort::KernelContext* context, Situation& situation) const;

  std::shared_ptr<const Schedule> schedule_for(const Situation& situation);
  void keep(const Situation& situation, std::shared_ptr<const Schedule> schedule);

  const Executor executor_;
  const Region region_;
  const ort::Owned<ort::Allocator> arena_;
  const std::shared_ptr<Replays> replays_;
  std::atomic<int64_t> turn_{0};
  std::mutex mutex_;
  std::list<Kept> kept_;  // The one that ran longest ago is first.
  std::map<Situation, std::list<Kept>::iterator> positions_;
};

}  // namespace ort_triton
