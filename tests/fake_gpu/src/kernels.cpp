// The kernels that go wrong. A test queues one on the default stream, through ctypes.

#include <unistd.h>

#include <cstdio>

#include "device.h"

using namespace device;

API int fake_fail_assertion() {
  return enqueue(nullptr, [] {
    std::fprintf(stderr, "%s:7: lookup: block: [0,0,0], thread: [0,0,0] Assertion `%s` failed.\n",
                 "table.cu", "index < size");
    kill_context(710);
  });
}

API int fake_touch_wild_address() {
  return enqueue(nullptr, [] { kill_context(700); });
}

API int fake_spin_for_ever() {
  return enqueue(nullptr, [] {
    while (true) pause();
  });
}
