// Threads for the CPU back ends.
#pragma once

#include <cstdint>
#include <functional>

namespace tilesieve::runtime {

// How many threads parallel_for may use when called from this thread: at first, the CPUs it may run on.
// Each calling thread has its own count, so it cannot change between sizing scratch memory and using it.
int worker_count();
void set_worker_count(int count);

// Calls task(index, worker) once for each index in [0, count), handing indices out in rising order as workers
// come free. `worker` is below worker_count(), and no two calls run at once with the same one.
// If a task throws, no more are started and the first exception is rethrown here.
void parallel_for(std::int64_t count, const std::function<void(std::int64_t index, int worker)>& task);

}  // namespace tilesieve::runtime
