#include "device.h"

#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

namespace device {

struct Stream {
  std::deque<std::function<void()>> queue;
  uint64_t queued = 0, done = 0;
};

namespace {

struct Block {
  size_t size;
  Memory kind;
};

struct Context {
  std::mutex mutex;
  std::condition_variable changed;
  std::atomic<int> error{0};
  Stream default_stream;
  // torch makes dozens of streams and uses few, so a stream gets its thread with its first work.
  std::vector<Stream*> started;
  std::map<const char*, Block, std::greater<>> blocks;
  Graph* capture = nullptr;
  std::set<Stream*> capturing;
  Mark held;
};

// Never destroyed, since the streams' threads run until the process is gone.
Context& context = *new Context;

Stream* resolve(Stream* stream) { return stream ? stream : &context.default_stream; }

void serve(Stream* stream) {
  std::unique_lock lock(context.mutex);
  while (true) {
    context.changed.wait(lock, [&] { return !stream->queue.empty() && !error(); });
    auto work = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    work();
    lock.lock();
    stream->done++;
    context.changed.notify_all();
  }
}

// A GPU takes no signals, so neither do its threads.
void start(Stream* stream) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  std::thread(serve, stream).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  context.started.push_back(stream);
}

bool is_passed(Mark mark) { return resolve(mark.stream)->done >= mark.position; }

}  // namespace

int error() { return context.error; }

void kill_context(int error) {
  std::lock_guard lock(context.mutex);
  context.error = error;
  context.changed.notify_all();
}

Stream* new_stream() { return new Stream; }

int enqueue(Stream* stream, std::function<void()> work) {
  if (Graph* graph = capture_of(stream)) return graph->push_back(std::move(work)), error();
  std::lock_guard lock(context.mutex);
  stream = resolve(stream);
  if (stream->queued++ == 0) start(stream);
  stream->queue.push_back([held = context.held, work = std::move(work)] {
    if (!wait(held)) work();
  });
  context.changed.notify_all();
  return error();
}

void hold_queue(Stream* stream) {
  const char* queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  std::lock_guard lock(context.mutex);
  if (queues && std::atoi(queues) == 1) context.held = {stream, resolve(stream)->queued};
}

Mark end_of(Stream* stream) {
  Graph* capture = capture_of(stream);
  std::lock_guard lock(context.mutex);
  return {stream, resolve(stream)->queued, capture};
}

int query(Mark mark) {
  std::lock_guard lock(context.mutex);
  return error() || is_passed(mark) ? error() : kNotReady;
}

int wait(Mark mark) {
  std::unique_lock lock(context.mutex);
  context.changed.wait(lock, [&] { return error() || is_passed(mark); });
  return error();
}

int wait_in(Stream* stream, Mark mark) {
  if (!mark.capture) return capture_of(stream) ? 0 : enqueue(stream, [=] { wait(mark); });
  std::lock_guard lock(context.mutex);
  if (mark.capture == context.capture) context.capturing.insert(stream);
  return 0;
}

void begin_capture(Stream* stream) {
  std::lock_guard lock(context.mutex);
  context.capture = new Graph;
  context.capturing = {stream};
}

Graph* end_capture() {
  std::lock_guard lock(context.mutex);
  context.capturing.clear();
  return std::exchange(context.capture, nullptr);
}

Graph* capture_of(Stream* stream) {
  std::lock_guard lock(context.mutex);
  return context.capturing.count(stream) ? context.capture : nullptr;
}

int wait_for_all() {
  std::vector<Mark> ends;
  {
    std::lock_guard lock(context.mutex);
    for (Stream* stream : context.started) ends.push_back({stream, stream->queued});
  }
  for (Mark end : ends) wait(end);
  return error();
}

int allocate(void** pointer, size_t size, Memory kind) {
  std::lock_guard lock(context.mutex);
  if (error()) return error();
  constexpr size_t kAlignment = 512;
  *pointer = std::aligned_alloc(kAlignment, (size / kAlignment + 1) * kAlignment);
  context.blocks[static_cast<char*>(*pointer)] = {size, kind};
  return 0;
}

int release(void* pointer) {
  if (wait_for_all() || !pointer) return error();
  std::lock_guard lock(context.mutex);
  if (!context.blocks.erase(static_cast<char*>(pointer))) return kInvalidValue;
  std::free(pointer);
  return 0;
}

Memory kind_of(const void* pointer) {
  std::lock_guard lock(context.mutex);
  auto address = static_cast<const char*>(pointer);
  auto block = context.blocks.lower_bound(address);
  bool inside = block != context.blocks.end() && address < block->first + block->second.size;
  return inside ? block->second.kind : kPageable;
}

}  // namespace device
