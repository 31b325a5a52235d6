// The CUDA runtime, as far as torch calls it to copy tensors and to run collectives.

#include <cstring>
#include <string>

#include "device.h"

using namespace device;

namespace {

// The start of `cudaDeviceProp`, which CUDA 12 and 13 lay out alike.
struct Properties {
  char name[256];
  char identity[32];
  size_t memory, shared_memory;
  int registers, warp_size;
  size_t pitch;
  int threads, block[3], grid[3], clock_rate;
  size_t constant_memory;
  int major, minor;
};

struct PointerAttributes {
  int type, device;
  const void *on_device, *on_host;
};

int describe(Properties* properties) {
  constexpr size_t kSmallestSize = 1008;
  std::memset(properties, 0, kSmallestSize);
  *properties = {"Fake GPU", {}, 1ul << 34, 1 << 16, 1 << 16, 32, 1ul << 31, 1024,
                 {1024, 1024, 64}, {1 << 30, 1 << 16, 1 << 16}, 0, 0, 9, 0};
  return 0;
}

}  // namespace

API int cudaGetDeviceCount(int* count) { return answer(count, 1); }
API int cudaGetDevice(int* device) { return answer(device, 0); }
API int cudaSetDevice() { return 0; }
API int cudaDriverGetVersion(int* version) { return answer(version, 13020); }
// CUDA 13 uses the first name, and CUDA 12 the second.
API int cudaGetDeviceProperties(Properties* properties) { return describe(properties); }
API int cudaGetDeviceProperties_v2(Properties* properties) { return describe(properties); }
API int cudaDeviceGetAttribute(int* value) { return answer(value, 0); }
API int cudaDeviceGetPCIBusId(char* text) { return std::strcpy(text, "0:0:0.0"), 0; }
API int cudaDeviceSynchronize() { return wait_for_all(); }
API int cudaPeekAtLastError() { return error(); }

API int cudaHostAlloc(void** pointer, size_t size) { return allocate(pointer, size, kPinned); }
API int cudaFreeHost(void* pointer) { return release(pointer); }

API int cudaPointerGetAttributes(PointerAttributes* attributes, const void* pointer) {
  return error() ?: answer(attributes, {kind_of(pointer), 0, pointer, pointer});
}

// Pageable memory is read before the call returns, and written before it returns too.
API int cudaMemcpyAsync(void* to, const char* from, size_t size, int, Stream* stream) {
  if (kind_of(from) == kPageable) {
    enqueue(stream, [to, staged = std::string(from, size)] {
      std::memcpy(to, staged.data(), staged.size());
    });
  } else {
    enqueue(stream, [=] { std::memmove(to, from, size); });
  }
  return kind_of(to) == kPageable ? wait(end_of(stream)) : error();
}

API int cudaMemsetAsync(void* to, int byte, size_t size, Stream* stream) {
  return enqueue(stream, [=] { std::memset(to, byte, size); });
}

API int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -1);
}

API int cudaStreamCreateWithPriority(Stream** stream) {
  return error() ?: answer(stream, new_stream());
}

API int cudaStreamQuery(Stream* stream) { return query(end_of(stream)); }
API int cudaStreamSynchronize(Stream* stream) { return wait(end_of(stream)); }
API int cudaThreadExchangeStreamCaptureMode() { return 0; }

// An event is a mark. It is null where rankwatch has forgiven its creation, so the error is first.
API int cudaEventCreateWithFlags(Mark** event) { return error() ?: answer(event, new Mark); }
API int cudaEventDestroy(Mark* event) { return error() ?: (delete event, 0); }
API int cudaEventQuery(Mark* event) { return error() ?: query(*event); }
API int cudaEventSynchronize(Mark* event) { return error() ?: wait(*event); }
API int cudaEventElapsedTime(float* time) { return error() ?: answer(time, 0.0f); }

API int cudaEventRecord(Mark* event, Stream* stream) {
  return error() ?: answer(event, end_of(stream));
}

API int cudaEventRecordWithFlags(Mark* event, Stream* stream) {
  return cudaEventRecord(event, stream);
}

API int cudaStreamWaitEvent(Stream* stream, Mark* event) {
  return error() ?: wait_in(stream, *event);
}

// torch's own kernels do nothing.
API int __cudaPushCallConfiguration() { return 0; }
API int __cudaPopCallConfiguration() { return 0; }
API int __cudaGetKernel() { return 0; }
API int __cudaLaunchKernel() { return error(); }
API int cudaLaunchKernel() { return error(); }
API int cudaLaunchKernelExC() { return error(); }
