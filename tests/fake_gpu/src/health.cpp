// What the check of a host needs: NVML, and the driver's part in the known-answer computation.
//
// The GPU's health is in files of the folder that FAKE_GPU_HEALTH names, so all processes share it.
// Each file holds a number, and one that is missing reads as 0. `xids` lists the Xids so far.
// `asked` and `computed` get a line for each reading of the recovery action, and each computation.

#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

#include "device.h"
#include "health.h"

using namespace device;

namespace {

constexpr int kNotSupported = 3, kNotFound = 6, kDriverNotLoaded = 9, kTimeout = 10;
constexpr int kComputeMode = 20;
constexpr unsigned kRecoveryAction = 230, kUnsignedInt = 1, kThreads = 256;
constexpr uint64_t kXidEvent = 8;
const char kUuid[] = "GPU-00010203-0405-0607-0809-0a0b0c0d0e0f";

struct FieldValue {
  uint32_t field, scope;
  int64_t timestamp, latency;
  uint32_t type, result;
  uint64_t value;
};

struct Event {
  void* device;
  uint64_t type, data;
  unsigned gpu_instance, compute_instance;
};

std::string path_of(const char* name) {
  const char* folder = std::getenv("FAKE_GPU_HEALTH");
  return folder ? std::string(folder) + "/" + name : "";
}

std::vector<uint64_t> numbers(const char* name) {
  std::ifstream file(path_of(name));
  std::vector<uint64_t> found;
  for (uint64_t number; file >> number;) found.push_back(number);
  return found;
}

int setting(const char* name) {
  auto found = numbers(name);
  return found.empty() ? 0 : found[0];
}

// The result of a query of the GPU.
int ask_driver() {
  while (setting("hangs")) usleep(10000);
  return setting("nvml_error");
}

}  // namespace

// This follows `known_answer.ptx`.
void health::compute_known_answer(uint32_t* answers, unsigned blocks) {
  for (uint32_t thread = 0; thread < kThreads; thread++) {
    uint32_t mixed = thread, bits;
    float sum = 0;
    for (int round = 0; round < 1024; round++) {
      mixed = mixed * 1664525 + 1013904223;
      sum = std::fma(sum, 0.75f, static_cast<float>(mixed >> 8));
      std::memcpy(&bits, &sum, sizeof bits);
      mixed += bits;
    }
    for (unsigned block = 0; block < blocks; block++) answers[block * kThreads + thread] = mixed;
  }
  unsigned wrong = setting("wrong_blocks");
  for (unsigned block = 0; block < blocks && block < wrong; block++) answers[block * kThreads] ^= 1;
  std::ofstream(path_of("computed"), std::ios::app) << "1\n";
}

int health::loading_error() { return setting("cuda_error"); }

API int cuInit() { return 0; }

API int cuDeviceGetUuid_v2(unsigned char* uuid) {
  for (int index = 0; index < 16; index++) uuid[index] = index;
  return 0;
}

API int cuDeviceGetAttribute(int* value, int attribute) {
  return attribute == kComputeMode ? answer(value, setting("compute_mode")) : kInvalidValue;
}

API int nvmlInit_v2() { return setting("no_nvml") ? kDriverNotLoaded : 0; }
API int nvmlShutdown() { return 0; }

// NVML does not know a MIG instance by the UUID that CUDA gives it.
API int nvmlDeviceGetHandleByUUID(const char* uuid, const char** device) {
  return setting("mig") || std::strcmp(uuid, kUuid) ? kNotFound : answer(device, &kUuid[0]);
}

API int nvmlDeviceGetTotalEccErrors(void*, int, int, uint64_t* count) {
  return ask_driver() ?: answer<uint64_t>(count, setting("ecc"));
}

API int nvmlDeviceGetFieldValues(void*, int, FieldValue* value) {
  bool known = value->field == kRecoveryAction && !setting("old_driver");
  value->result = known ? 0 : kNotSupported;
  value->type = kUnsignedInt;
  value->value = setting("recovery_action");
  int result = ask_driver();
  std::ofstream(path_of("asked"), std::ios::app) << "1\n";
  return result;
}

API int nvmlDeviceGetCurrentClocksThrottleReasons(void*, uint64_t* reasons) {
  return ask_driver() ?: answer<uint64_t>(reasons, setting("throttle_reasons"));
}

API int nvmlDeviceGetClockInfo(void*, int, unsigned* mhz) {
  return answer<unsigned>(mhz, setting("clock"));
}

API int nvmlDeviceGetMaxClockInfo(void*, int, unsigned* mhz) { return answer(mhz, 1980u); }

// A set is the count of the Xids that it has passed.
API int nvmlEventSetCreate(size_t** set) { return answer(set, new size_t); }
API int nvmlEventSetFree(size_t* set) { return delete set, 0; }

API int nvmlDeviceRegisterEvents(void*, uint64_t, size_t* set) {
  return answer(set, numbers("xids").size());
}

API int nvmlEventSetWait_v2(size_t* set, Event* event) {
  auto xids = numbers("xids");
  if (*set >= xids.size()) return kTimeout;
  return answer(event, Event{nullptr, kXidEvent, xids[(*set)++], ~0u, ~0u});
}
