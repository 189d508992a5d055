#include "runtime/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "runtime/check.h"

namespace tilesieve::runtime {
namespace {

int usable_cpus() {
  cpu_set_t cpus;
  return sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : CPU_SETSIZE;
}

int& workers_of_this_thread() {
  thread_local int count = usable_cpus();
  return count;
}

}  // namespace

int worker_count() { return workers_of_this_thread(); }

void set_worker_count(int count) {
  require(count >= 1, "the number of CPU threads is ", count, ", but must be at least 1");
  workers_of_this_thread() = count;
}

// Threads last for one call. That costs microseconds beside tasks worth threading, and leaves no pool for
// fork() to break or for concurrent callers to share.
void parallel_for(std::int64_t count, const std::function<void(std::int64_t index, int worker)>& task) {
  std::atomic<std::int64_t> next = 0;
  std::atomic_flag failed;
  std::exception_ptr failure;
  const auto work = [&](int worker) {
    try {
      for (std::int64_t index = next++; index < count; index = next++) task(index, worker);
    } catch (...) {
      next = count;
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  };

  const std::int64_t workers = std::min<std::int64_t>(worker_count(), count);
  std::vector<std::jthread> others;
  for (int worker = 1; worker < workers; ++worker) others.emplace_back(work, worker);
  work(0);
  others.clear();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tilesieve::runtime
