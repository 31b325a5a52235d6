// A communicator: byte pipes between all its ranks, in a file that each of them maps.
#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "device.h"

namespace nccl {

constexpr int kCudaError = 1;
constexpr int kInternalError = 3;
constexpr int kInvalidArgument = 4;
constexpr int kMostRanks = 4;

// Nothing but bytes passes, so ranks that disagree get wrong numbers or wait for ever.
struct Pipe {
  std::atomic<bool> has_end[2];
  std::atomic<size_t> written, read;
  char bytes[1 << 16];
};

// Sends and receives do not queue behind collectives.
enum Channel { kCollective, kPointToPoint };

// A rank's wish in a split.
struct Wish {
  int color, key;
};

struct Shared {
  std::atomic<int> arrived;
  Wish wishes[kMostRanks];
  Pipe pipes[2][kMostRanks][kMostRanks];
};

// Never deleted, so that a use after the free is caught.
struct Comm {
  int rank, size;
  std::string name;
  Shared* shared;
  int splits = 0;
  std::atomic<bool> aborted{false}, freed{false};
};

// Ends the process if the communicator has been freed.
Comm& use(Comm* comm);

// Polls until `done`. False if the communicator is aborted first.
bool await(Comm* comm, const std::function<bool()>& done);

// Runs a step now, or else at the end of the outermost group.
int defer(std::function<int()> step);

struct Transfer {
  Pipe* pipe;
  bool sends;
  char* data;
  size_t left;
};

// What one call has the GPU do: move bytes, and then compute the result from them.
struct Task {
  Comm* comm;
  device::Stream* stream;
  Channel channel = kCollective;
  std::vector<Transfer> transfers = {};
  std::function<void()> finish = [] {};

  void send(int peer, const void* data, size_t size);
  void receive(int peer, void* data, size_t size);
};

// The tasks of one group that share a communicator and a stream become one kernel.
int launch(Task task);

}  // namespace nccl
