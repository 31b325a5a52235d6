// What a commit needs: device memory that can run out, and rankwatch's own kernels.

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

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

// These two follow `finite.rs` and `count.ptx`.
struct Piece {
  const uint64_t* start;
  uint64_t exponents;
  uint32_t words, count;
  size_t tensor;
};

void count_non_finite(Piece& piece) {
  uint64_t shifted = piece.exponents << 1;
  uint64_t ones = piece.exponents & ~shifted, signs = shifted & ~piece.exponents;
  piece.count = 0;
  for (uint32_t index = 0; index < piece.words; index++) {
    piece.count += __builtin_popcountl(((piece.start[index] & piece.exponents) + ones) & signs);
  }
}

}  // namespace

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
  return enqueue(stream, [=] { std::memcpy(to, from, size); });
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
    for (unsigned block = 0; block < blocks; block++) count_non_finite(pieces[block]);
  });
}
