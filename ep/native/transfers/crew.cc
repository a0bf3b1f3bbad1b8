#include "crew.h"

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>
#include <system_error>
#include <thread>

namespace ort_triton::transfers {
namespace {

struct Job {
  const std::function<void()>& work;
  size_t vacancies;
  std::atomic<size_t> working = 0;
};

// Never destroyed, so its threads sleep through the exit.
class Crew {
 public:
  void post(Job* job) {
    {
      const std::lock_guard lock(mutex_);
      grow_to(job->vacancies);
      open_.push_back(job);
    }
    posted_.notify_all();
  }

  void withdraw(Job* job) {
    const std::lock_guard lock(mutex_);
    open_.remove(job);
  }

 private:
  void grow_to(size_t size) {
    try {
      for (; size_ < size; ++size_) std::thread(&Crew::serve, this).detach();
    } catch (const std::system_error&) {
      // Those that there are do the work.
    }
  }

  void serve() {
    pthread_setname_np(pthread_self(), "ort-triton-copy");
    for (;;) {
      Job* const job = join_a_job();
      job->work();
      --job->working;
    }
  }

  Job* join_a_job() {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [this] { return !open_.empty(); });
    Job* const job = open_.front();
    ++job->working;
    if (--job->vacancies == 0) open_.pop_front();
    return job;
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::list<Job*> open_;
  size_t size_ = 0;
};

Crew* crew = new Crew;

// A forked child has none of its parent's threads.
[[maybe_unused]] const int registration = pthread_atfork(nullptr, nullptr, [] { crew = new Crew; });

}  // namespace

void share(size_t helpers, const std::function<void()>& work) {
  if (helpers == 0) return work();
  Job job{work, helpers};
  crew->post(&job);
  work();
  crew->withdraw(&job);
  // The others are at their last piece, which takes less time than waking from a sleep.
  while (job.working) std::this_thread::yield();
}

}  // namespace ort_triton::transfers
