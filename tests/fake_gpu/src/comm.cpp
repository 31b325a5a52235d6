// The life of a communicator.

#include "comm.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace nccl {
namespace {

struct UniqueId {
  char name[128];
};

// The start of `ncclConfig_t`.
struct Config {
  char header[16];
  int blocking;
};

std::atomic<int> injected_error{0};
std::atomic<Comm*> last_freed{nullptr};

[[noreturn]] void crash(const char* why) {
  std::fprintf(stderr, "fake NCCL: %s\n", why);
  std::abort();
}

Shared* map(const std::string& name) {
  auto path = std::string(std::getenv("KIT_FOLDER")) + "/" + name;
  int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0 || ftruncate(file, sizeof(Shared))) crash("cannot make the shared file");
  void* memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) crash("cannot map the shared file");
  close(file);
  return static_cast<Shared*>(memory);
}

bool meet(Comm* comm, Shared* place) {
  place->arrived++;
  return await(comm, [=] { return place->arrived == comm->size; });
}

// The real clean-up waits for the whole GPU too, and can hang once the context is dead.
int reclaim(Comm* comm) {
  while (device::wait_for_all()) pause();
  use(comm).freed = true;
  last_freed = comm;
  return 0;
}

// The child is put at `address`, if there is one, as an allocator would.
int split(Comm* parent, std::string name, Wish own, Comm** handle, Comm* address) {
  Shared* meeting = map(name);
  meeting->wishes[parent->rank] = own;
  if (!meet(parent, meeting)) return kInternalError;
  int rank = 0, size = 0;
  for (int other = 0; other < parent->size; other++) {
    Wish wish = meeting->wishes[other];
    size += wish.color == own.color;
    rank += wish.color == own.color && std::pair(wish.key, other) < std::pair(own.key, parent->rank);
  }
  if (own.color < 0) return 0;
  name += "." + std::to_string(own.color);
  void* memory = address ?: operator new(sizeof(Comm));
  __atomic_store_n(handle, new (memory) Comm{rank, size, name, map(name)}, __ATOMIC_RELEASE);
  return 0;
}

}  // namespace

Comm& use(Comm* comm) {
  if (comm->freed) crash("a communicator is used after it was freed");
  return *comm;
}

bool await(Comm* comm, const std::function<bool()>& done) {
  while (!use(comm).aborted) {
    if (done()) return true;
    usleep(500);
  }
  return false;
}

API int ncclGetUniqueId(UniqueId* id) {
  static std::atomic<int> count;
  *id = {};
  std::snprintf(id->name, sizeof id->name, "nccl-%d-%d", getpid(), count++);
  return 0;
}

// The handle is stored before the wait, so that another thread can abort it.
API int ncclCommInitRankConfig(Comm** handle, int size, UniqueId id, int rank) {
  if (size > kMostRanks) return kInvalidArgument;
  if (device::error()) return kCudaError;
  auto comm = new Comm{rank, size, id.name, map(id.name)};
  __atomic_store_n(handle, comm, __ATOMIC_RELEASE);
  return defer([=] { return meet(comm, comm->shared) ? 0 : kInternalError; });
}

// The handle is stored after the wait, which only an abort of the parent ends early. A child that
// does not block gets it after this has returned.
API int ncclCommSplit(Comm* parent, int color, int key, Comm** handle, const Config* config) {
  *handle = nullptr;
  auto name = use(parent).name + "." + std::to_string(parent->splits++);
  if (config->blocking) return split(parent, name, {color, key}, handle, nullptr);
  std::thread([=] {
    usleep(20000);
    split(parent, name, {color, key}, color < 0 ? nullptr : handle, last_freed.exchange(nullptr));
  }).detach();
  return 0;
}

API int ncclCommShrink(Comm* parent, int* excluded, int count, Comm** handle) {
  int rank = use(parent).rank;
  rank -= std::count_if(excluded, excluded + count, [=](int other) { return other < rank; });
  auto name = parent->name + ".shrunk";
  *handle = new Comm{rank, parent->size - count, name, map(name)};
  (*handle)->shared->arrived++;
  auto child = *handle;
  return await(parent, [=] { return child->shared->arrived == child->size; }) ? 0 : kInternalError;
}

API int ncclCommAbort(Comm* comm) {
  if (!comm) return 0;
  use(comm).aborted = true;
  return defer([=] { return reclaim(comm); });
}

API int ncclCommFinalize(Comm* comm) { return use(comm).aborted ? kInternalError : 0; }

API int ncclCommDestroy(Comm* comm) {
  return defer([=] { return reclaim(comm); });
}

API int ncclCommCount(Comm* comm, int* size) { return device::answer(size, use(comm).size); }
API int ncclCommUserRank(Comm* comm, int* rank) { return device::answer(rank, use(comm).rank); }
API int ncclCommRegister(Comm* comm) { return use(comm), 0; }
API int ncclCommDeregister(Comm* comm) { return use(comm), 0; }

API int ncclCommGetAsyncError(Comm* comm, int* error) {
  use(comm);
  return device::answer(error, injected_error.load());
}

// For tests: from now on every communicator reports `ncclRemoteError`, as when a link is down.
API void fake_break_network() { injected_error = 6; }

}  // namespace nccl
