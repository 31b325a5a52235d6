// Device memory that has a descriptor, and so can outlive its process.

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "commits.h"
#include "device.h"

using namespace device;

namespace {

size_t size_of(int descriptor) {
  struct stat status;
  return fstat(descriptor, &status) ? 0 : status.st_size;
}

}  // namespace

API int cuMemGetAllocationGranularity(size_t* unit) { return answer(unit, size_t{2} << 20); }

// A handle is a descriptor.
API int cuMemCreate(uint64_t* handle, size_t size) {
  if (int result = error() ?: commits::charge(size)) return result;
  *handle = memfd_create("fake-gpu", MFD_CLOEXEC);
  return ftruncate(*handle, size) ? kInvalidValue : 0;
}

API int cuMemRelease(uint64_t handle) { return commits::refund(size_of(handle)), close(handle); }
API int cuMemExportToShareableHandle(int* to, uint64_t handle) { return answer(to, dup(handle)); }

API int cuMemImportFromShareableHandle(uint64_t* handle, size_t from) {
  return error() ?: commits::charge(size_of(from)) ?: answer<uint64_t>(handle, dup(from));
}

API int cuMemAddressReserve(void** address, size_t size) {
  return answer(address, mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

API int cuMemMap(void* address, size_t size, size_t, uint64_t handle) {
  void* mapped = mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, handle, 0);
  return mapped == address ? 0 : kInvalidValue;
}

API int cuMemSetAccess() { return 0; }
API int cuMemUnmap(void* address, size_t size) { return mprotect(address, size, PROT_NONE); }
API int cuMemAddressFree(void* address, size_t size) { return munmap(address, size); }
