// A GPU made of host memory and threads. The runtime, the driver and NCCL are layers over it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#define API extern "C" __attribute__((visibility("default")))

namespace device {

constexpr int kInvalidValue = 1;
constexpr int kNotReady = 600;

// Runs its work in order. Null is the default stream.
struct Stream;

using Graph = std::vector<std::function<void()>>;

// A place in a stream, which is passed once all the work before it has run.
struct Mark {
  Stream* stream = nullptr;
  uint64_t position = 0;
  // The capture in which the mark was made, if any.
  Graph* capture = nullptr;
};

// The sticky error, or 0 while the context lives. Every `int` below is a CUDA result.
int error();
void kill_context(int error);

Stream* new_stream();
int enqueue(Stream* stream, std::function<void()> work);
// With CUDA_DEVICE_MAX_CONNECTIONS=1, all later work waits for what this stream has now.
void hold_queue(Stream* stream);
Mark end_of(Stream* stream);
int query(Mark mark);
int wait(Mark mark);
int wait_in(Stream* stream, Mark mark);
int wait_for_all();

// One capture at a time. A stream joins it by waiting for a mark that was made in it.
void begin_capture(Stream* stream);
Graph* end_capture();
Graph* capture_of(Stream* stream);

// Numbered as `cudaMemoryType` is.
enum Memory { kPageable, kPinned, kDevice };
int allocate(void** pointer, size_t size, Memory kind);
int release(void* pointer);
Memory kind_of(const void* pointer);

// Stores what a call has found, and gives its result.
template <typename T>
int answer(T* place, T value) {
  *place = value;
  return 0;
}

}  // namespace device
