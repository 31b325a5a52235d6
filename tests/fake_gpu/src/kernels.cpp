// The kernels that go wrong. A test queues one on the default stream, through ctypes.

#include <unistd.h>

#include <cstdio>

#include "device.h"

using namespace device;

namespace {

// As CUPTI has them, for `cuLaunchKernel`.
constexpr unsigned kDriverApi = 1, kLaunchKernel = 307;
struct Parameters {
  void* function;
  unsigned sizes[7];
  Stream* stream;
};
struct Data {
  unsigned is_exit;
  const char* function;
  Parameters* parameters;
  int* result;
  const char* symbol;
  void* context;
  unsigned context_id;
  uint64_t* correlation;
};

void (*callback)(void*, unsigned, unsigned, Data*);
void* user_data;

int launch(const char* name, std::function<void()> kernel, Stream* stream = nullptr) {
  Parameters parameters = {nullptr, {}, stream};
  int result = 0;
  uint64_t correlation = 0;
  Data data = {0, "cuLaunchKernel", &parameters, &result, name, nullptr, 0, &correlation};
  if (callback) callback(user_data, kDriverApi, kLaunchKernel, &data);
  result = enqueue(stream, std::move(kernel));
  data.is_exit = 1;
  if (callback) callback(user_data, kDriverApi, kLaunchKernel, &data);
  return result;
}

}  // namespace

API int cuptiSubscribe(void**, decltype(callback) given, void* data) {
  return callback = given, user_data = data, 0;
}
API int cuptiEnableCallback() { return 0; }
API int cuptiUnsubscribe() { return callback = nullptr, 0; }
API int fake_has_subscriber() { return callback != nullptr; }

API int fake_compute() {
  return launch("_Z4idlev", [] { usleep(20000); }, new_stream());
}

API int fake_fail_assertion() {
  return launch("_ZN2at6native6lookupIfEEvPT_", [] {
    std::fprintf(stderr, "%s:7: lookup: block: [0,0,0], thread: [0,0,0] Assertion `%s` failed.\n",
                 "table.cu", "index < size");
    kill_context(710);
  });
}

API int fake_touch_wild_address() {
  return launch("scribble", [] { kill_context(700); });
}

API int fake_spin_for_ever() {
  return enqueue(nullptr, [] {
    while (true) pause();
  });
}
