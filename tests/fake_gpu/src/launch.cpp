// Groups of calls, and the kernel that runs their transfers side by side.

#include <unistd.h>

#include <algorithm>
#include <set>
#include <utility>

#include "comm.h"

namespace nccl {
namespace {

thread_local int depth = 0;
thread_local std::vector<std::function<int()>> deferred;
thread_local std::vector<Task> pending;

std::atomic<bool> ignores_aborts{false};

// `ncclSimInfo_t`.
struct Estimate {
  char header[16];
  float microseconds;
};

void advance(Transfer& transfer) {
  Pipe& pipe = *transfer.pipe;
  constexpr size_t kCapacity = sizeof pipe.bytes;
  auto& position = transfer.sends ? pipe.written : pipe.read;
  size_t filled = pipe.written - pipe.read, offset = position % kCapacity;
  size_t possible = transfer.sends ? kCapacity - filled : filled;
  size_t size = std::min({transfer.left, possible, kCapacity - offset});
  if (transfer.sends) {
    std::copy_n(transfer.data, size, pipe.bytes + offset);
  } else {
    std::copy_n(pipe.bytes + offset, size, transfer.data);
  }
  position += size;
  transfer.data += size;
  transfer.left -= size;
}

// An aborted kernel ends with no error, and computes its result from whatever has arrived.
void kernel(std::vector<Task> tasks) {
  await(tasks[0].comm, [&] {
    std::set<std::pair<Pipe*, bool>> busy;
    for (Task& task : tasks) {
      for (Transfer& transfer : task.transfers) {
        if (device::error() || busy.count({transfer.pipe, transfer.sends})) continue;
        advance(transfer);
        if (transfer.left) busy.emplace(transfer.pipe, transfer.sends);
      }
    }
    return busy.empty();
  });
  while (ignores_aborts && tasks[0].comm->aborted) pause();
  for (Task& task : tasks) task.finish();
}

// The first use of a pipe blocks the calling thread until the other end uses it too.
bool connect(const std::vector<Task>& tasks) {
  for (const Task& task : tasks) {
    for (const Transfer& it : task.transfers) it.pipe->has_end[it.sends] = true;
  }
  auto is_joined = [](const Transfer& it) { return it.pipe->has_end[!it.sends].load(); };
  return std::all_of(tasks.begin(), tasks.end(), [&](const Task& task) {
    auto& all = task.transfers;
    auto done = [&] { return std::all_of(all.begin(), all.end(), is_joined); };
    return done() || await(task.comm, done);
  });
}

int launch_pending() {
  auto tasks = std::exchange(pending, {});
  if (!tasks.empty() && device::error()) return kCudaError;
  if (!connect(tasks)) return kInternalError;
  for (auto first = tasks.begin(); first != tasks.end();) {
    auto belongs = [comm = first->comm, stream = first->stream](const Task& task) {
      return task.comm == comm && task.stream == stream;
    };
    auto last = std::stable_partition(first, tasks.end(), belongs);
    if (device::enqueue(first->stream, [fused = std::vector(first, last)] { kernel(fused); })) {
      return kCudaError;
    }
    first = last;
  }
  return 0;
}

}  // namespace

void Task::send(int peer, const void* data, size_t size) {
  Pipe* pipe = &use(comm).shared->pipes[channel][comm->rank][peer];
  transfers.push_back({pipe, true, static_cast<char*>(const_cast<void*>(data)), size});
}

void Task::receive(int peer, void* data, size_t size) {
  Pipe* pipe = &use(comm).shared->pipes[channel][peer][comm->rank];
  transfers.push_back({pipe, false, static_cast<char*>(data), size});
}

int defer(std::function<int()> step) {
  if (depth == 0) return step();
  deferred.push_back(std::move(step));
  return 0;
}

int launch(Task task) {
  pending.push_back(std::move(task));
  return defer(launch_pending);
}

API int ncclGroupStart() {
  depth++;
  return 0;
}

API int ncclGroupSimulateEnd(Estimate* estimate) {
  depth--;
  deferred.clear();
  pending.clear();
  return device::answer(&estimate->microseconds, 1.0f);
}

// For tests: from now on kernels are as those that never look at the abort flag.
API void fake_ignore_aborts() { ignores_aborts = true; }

API int ncclGroupEnd() {
  if (--depth > 0) return 0;
  int result = 0;
  for (auto& step : std::exchange(deferred, {})) result = std::max(result, step());
  return result;
}

}  // namespace nccl
