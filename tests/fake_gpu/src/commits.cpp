// What a commit needs: device memory that can run out, and rankwatch's own kernels.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "commits.h"
#include "device.h"
#include "health.h"

using namespace device;

namespace {

constexpr int kOutOfMemory = 2;
constexpr size_t kKnownAnswer = 1;
constexpr size_t kTotal = 1ul << 34;

std::mutex mutex;
std::map<void*, size_t> sizes;
std::atomic<size_t> used;
std::atomic<int> milliseconds_a_mib;
thread_local int last_error;

int take(void** pointer, size_t size) {
  std::lock_guard lock(mutex);
  if (used + size > kTotal) return kOutOfMemory;
  return allocate(pointer, size, kDevice) ?: (used += sizes[*pointer] = size, 0);
}

int give_back(void* pointer) {
  {
    std::lock_guard lock(mutex);
    if (auto block = sizes.extract(pointer)) used -= block.mapped();
  }
  return release(pointer);
}

// These two follow `scan.rs` and `scan.ptx`, but for the digest's arithmetic.
struct Piece {
  const char* start;
  char* target;
  uint64_t exponents, first_word, length, count, digest[2];
};

void scan(Piece& piece) {
  uint64_t shifted = piece.exponents << 1;
  uint64_t ones = piece.exponents & ~shifted, signs = shifted & ~piece.exponents;
  if (piece.target) std::memcpy(piece.target, piece.start, piece.length);
  for (uint64_t at = 0; at < piece.length; at += 8) {
    uint64_t word = 0;
    std::memcpy(&word, piece.start + at, std::min<uint64_t>(8, piece.length - at));
    piece.count += __builtin_popcountl(((word & piece.exponents) + ones) & signs);
    word = (word ^ word >> 32) * (2 * (piece.first_word + at / 8) + 0x9e3779b97f4a7c15);
    piece.digest[0] += word ^ word >> 29;
    piece.digest[1] += word * word;
  }
}

}  // namespace

int commits::charge(size_t size) { return used + size > kTotal ? kOutOfMemory : (used += size, 0); }
void commits::refund(size_t size) { used -= size; }

API void fake_slow_the_bus(int milliseconds) { milliseconds_a_mib = milliseconds; }
API void fake_leave_free(size_t size) { used = kTotal - size; }

API int cudaMalloc(void** pointer, size_t size) {
  int result = take(pointer, size);
  if (result) last_error = result;
  return result;
}

API int cudaFree(void* pointer) { return give_back(pointer); }
API int cudaGetLastError() { return error() ?: std::exchange(last_error, 0); }
API int cudaMemGetInfo(size_t* free, size_t* total) {
  *total = kTotal;
  return answer(free, kTotal - used);
}

API int cuMemAlloc_v2(void** pointer, size_t size) { return take(pointer, size); }
API int cuMemFree_v2(void* pointer) { return give_back(pointer); }
API int cuMemHostAlloc(void** pointer, size_t size) { return allocate(pointer, size, kPinned); }
API int cuMemFreeHost(void* pointer) { return release(pointer); }
API int cuMemHostUnregister() { return 0; }
API int cuEventSynchronize(Mark* event) { return error() ?: wait(*event); }

API int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  return enqueue(stream, [=] {
    std::this_thread::sleep_for(std::chrono::milliseconds((size >> 20) * milliseconds_a_mib));
    std::memcpy(to, from, size);
  });
}

API int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  return enqueue(stream, [=] { std::memcpy(to, from, size); });
}

API int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  return cuMemcpyHtoDAsync_v2(to, from, size, stream);
}

API int cuModuleLoadData() { return health::loading_error(); }

API int cuModuleGetFunction(size_t* kernel, void*, const char* name) {
  return answer<size_t>(kernel, std::strcmp(name, "known_answer") ? 0 : kKnownAnswer);
}

API int cuLaunchKernel(size_t kernel, unsigned blocks, unsigned, unsigned, unsigned, unsigned,
                       unsigned, unsigned, Stream* stream, void*** arguments) {
  return enqueue(stream, [=, address = **arguments] {
    if (kernel == kKnownAnswer) {
      return health::compute_known_answer(static_cast<uint32_t*>(address), blocks);
    }
    auto pieces = static_cast<Piece*>(address);
    for (unsigned block = 0; block < blocks; block++) scan(pieces[block]);
  });
}
