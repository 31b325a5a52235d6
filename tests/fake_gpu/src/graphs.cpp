// CUDA graphs. A graph is its captured work, in an order that honours every dependency.

#include "device.h"

using namespace device;

API int cudaStreamBeginCapture(Stream* stream) { return begin_capture(stream), error(); }
API int cudaStreamEndCapture(Stream*, Graph** graph) { return answer(graph, end_capture()); }

API int cudaStreamIsCapturing(Stream* stream, int* status) {
  return error() ?: answer(status, int{capture_of(stream) != nullptr});
}

API int cuStreamIsCapturing(Stream* stream, int* status) {
  return cudaStreamIsCapturing(stream, status);
}

API int cudaStreamGetCaptureInfo(Stream* stream, int* status, uint64_t* id, Graph** graph) {
  if (id) *id = reinterpret_cast<uint64_t>(capture_of(stream));
  if (graph) *graph = capture_of(stream);
  return cudaStreamIsCapturing(stream, status);
}

API int cudaStreamGetCaptureInfo_v2(Stream* stream, int* status, uint64_t* id, Graph** graph) {
  return cudaStreamGetCaptureInfo(stream, status, id, graph);
}

API int cudaGraphGetNodes(Graph* graph, void*, size_t* count) {
  return answer(count, graph->size());
}

API int cudaGraphInstantiate(Graph** executable, Graph* graph) {
  return error() ?: answer(executable, new Graph(*graph));
}

API int cudaGraphInstantiateWithFlags(Graph** executable, Graph* graph) {
  return cudaGraphInstantiate(executable, graph);
}

API int cudaGraphLaunch(Graph* executable, Stream* stream) {
  for (const auto& work : *executable) enqueue(stream, work);
  return error();
}

// Nothing is freed, so that no two captures have the same id.
API int cudaGraphDestroy() { return error(); }
API int cudaGraphExecDestroy() { return error(); }

// What a graph retains lives for ever.
API int cudaUserObjectCreate(void** object, void* data) { return answer(object, data); }
API int cudaUserObjectRelease() { return 0; }
API int cudaGraphRetainUserObject() { return 0; }
