// NCCL's operations, each made of transfers between pairs of ranks.

#include <memory>

#include "comm.h"

namespace nccl {
namespace {

using device::Stream;

// From `ncclDataType_t` and `ncclRedOp_t`.
constexpr size_t kWidths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
constexpr int kUint8 = 1, kInt32 = 2, kFloat32 = 7;
constexpr int kSum = 0;

template <typename T>
void sum(const std::vector<char>& parts, void* output, size_t count) {
  auto values = reinterpret_cast<const T*>(parts.data());
  for (size_t index = 0; index < count; index++) {
    T total = 0;
    for (size_t at = index; at < parts.size() / sizeof(T); at += count) total += values[at];
    static_cast<T*>(output)[index] = total;
  }
}

Task gather_all(const void* input, char* output, size_t size, Comm* comm, Stream* stream) {
  Task task{comm, stream};
  for (int peer = 0; peer < comm->size; peer++) {
    task.send(peer, input, size);
    task.receive(peer, output + peer * size, size);
  }
  return task;
}

}  // namespace

API int ncclAllReduce(const void* input, void* output, size_t count, int type, int op, Comm* comm,
                      Stream* stream) {
  auto add = type == kFloat32 ? sum<float>
             : type == kInt32 ? sum<uint32_t>
             : type == kUint8 ? sum<uint8_t>
                              : nullptr;
  if (!add || op != kSum) return kInvalidArgument;
  size_t size = count * kWidths[type];
  auto parts = std::make_shared<std::vector<char>>(size * comm->size, 0x55);
  Task task = gather_all(input, parts->data(), size, comm, stream);
  task.finish = [=] { add(*parts, output, count); };
  return launch(task);
}

API int ncclAllGather(const void* input, char* output, size_t count, int type, Comm* comm,
                      Stream* stream) {
  return launch(gather_all(input, output, count * kWidths[type], comm, stream));
}

API int ncclBroadcast(const void* input, void* output, size_t count, int type, int root, Comm* comm,
                      Stream* stream) {
  Task task{comm, stream};
  for (int peer = 0; peer < comm->size && comm->rank == root; peer++) {
    task.send(peer, input, count * kWidths[type]);
  }
  task.receive(root, output, count * kWidths[type]);
  return launch(task);
}

API int ncclBcast(void* data, size_t count, int type, int root, Comm* comm, Stream* stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

API int ncclSend(const void* data, size_t count, int type, int peer, Comm* comm, Stream* stream) {
  Task task{comm, stream, kPointToPoint};
  task.send(peer, data, count * kWidths[type]);
  return launch(task);
}

API int ncclRecv(void* data, size_t count, int type, int peer, Comm* comm, Stream* stream) {
  Task task{comm, stream, kPointToPoint};
  task.receive(peer, data, count * kWidths[type]);
  return launch(task);
}

}  // namespace nccl
