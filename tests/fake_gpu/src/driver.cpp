// The CUDA driver, as far as rankwatch and torch call it.
//
// Here and in the other layers, a function leaves out the trailing parameters that it ignores.

#include "device.h"

using namespace device;

namespace {

void* const kContext = reinterpret_cast<void*>(0xc0de);

}  // namespace

API int cuDeviceGet(int* device) { return answer(device, 0); }
API int cuDeviceGetCount(int* count) { return answer(count, 1); }
API int cuDevicePrimaryCtxGetState(int, unsigned*, int* active) { return answer(active, 1); }
API int cuDevicePrimaryCtxRetain(void** context) { return answer(context, kContext); }
API int cuCtxGetCurrent(void** context) { return answer(context, kContext); }
API int cuCtxSetCurrent() { return 0; }
API int cuThreadExchangeStreamCaptureMode() { return 0; }

API int cuStreamCreate(Stream** stream) { return error() ?: answer(stream, new_stream()); }
API int cuStreamDestroy_v2() { return 0; }
API int cuStreamQuery(Stream* stream) { return query(end_of(stream)); }

API int cuStreamSynchronize(Stream* stream) { return wait(end_of(stream)); }
API int cuCtxSynchronize() { return wait_for_all(); }

API int cuEventCreate(Mark** event) { return error() ?: answer(event, new Mark); }
API int cuEventRecord(Mark* event, Stream* stream) { return error() ?: answer(event, end_of(stream)); }
API int cuEventDestroy_v2(Mark* event) { return delete event, 0; }
API int cuEventQuery(Mark* event) { return query(*event); }

API int cuStreamWriteValue32_v2(Stream* stream, uint32_t* address, uint32_t value) {
  hold_queue(stream);
  return enqueue(stream, [=] { __atomic_store_n(address, value, __ATOMIC_SEQ_CST); });
}

API int cuMemHostRegister_v2() { return error(); }
API int cuMemHostGetDevicePointer_v2(void** address, void* host) { return answer(address, host); }

API int cuPointerGetAttribute(unsigned* type, int, void* pointer) {
  *type = kind_of(pointer);
  return error() ?: *type == kPageable ? kInvalidValue : 0;
}

API int cuGetErrorName(int code, const char** name) {
  *name = code == 710 ? "CUDA_ERROR_ASSERT" : code == 700 ? "CUDA_ERROR_ILLEGAL_ADDRESS" : nullptr;
  return *name ? 0 : kInvalidValue;
}

API int cuGetErrorString(int code, const char** text) {
  *text = code == 710   ? "device-side assert triggered"
          : code == 700 ? "an illegal memory access was encountered"
                        : nullptr;
  return *text ? 0 : kInvalidValue;
}
