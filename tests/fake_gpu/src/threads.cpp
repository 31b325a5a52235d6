// A process that has reached its limit on threads, as far as rankwatch can tell.

#include <dlfcn.h>

#include <atomic>
#include <cerrno>
#include <cstring>

#include "device.h"

namespace {

std::atomic<bool> refuses{false};

}  // namespace

API void fake_refuse_threads(int on) { refuses = on; }

// Under another name, since the headers declare this function with their own types.
API int create_thread(void*, void*, void*, void*) __asm__("pthread_create");

int create_thread(void* thread, void* attributes, void* work, void* argument) {
  static auto real = reinterpret_cast<decltype(&create_thread)>(dlsym(RTLD_NEXT, "pthread_create"));
  Dl_info caller;
  bool is_ours = refuses && dladdr(__builtin_return_address(0), &caller) &&
                 std::strstr(caller.dli_fname, "rankwatch/_native");
  return is_ours ? EAGAIN : real(thread, attributes, work, argument);
}
