#include "cuda_graph.h"

#include "cuda_abi.h"
#include "cuda_entry.h"

namespace ort_triton::cuda {
namespace {

// Edges with data came with CUDA 12.3. With an older driver, no Graph can be made.
struct GraphDriver {
  Entry<Context*> current_context{"cuCtxGetCurrent"};
  Entry<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  Entry<void**, unsigned> create{"cuGraphCreate"};
  Entry<void**, void*, void* const*, size_t, const KernelNodeParameters*> add_kernel{
      "cuGraphAddKernelNode_v2"};
  Entry<void*, void* const*, void* const*, const EdgeData*, size_t> add_edges{
      "cuGraphAddDependencies_v2"};
  Entry<void**, void*, unsigned long long> instantiate{"cuGraphInstantiateWithFlags"};
  Entry<void*, void*, const KernelNodeParameters*> replace{"cuGraphExecKernelNodeSetParams_v2"};
  Entry<void*, Stream> launch{"cuGraphLaunch"};
  Entry<void*> destroy_executable{"cuGraphExecDestroy"};
  Entry<void*> destroy{"cuGraphDestroy"};
};

const GraphDriver& graph_driver() {
  static const GraphDriver instance;
  return instance;
}

// While it lives, this thread may allocate and free without spoiling a capture elsewhere.
class Relaxed {
 public:
  Relaxed() { graph_driver().exchange_capture_mode(&mode_); }
  ~Relaxed() { graph_driver().exchange_capture_mode.succeeds(&mode_); }

 private:
  int mode_ = kRelaxedCapture;
};

KernelNodeParameters node_for(const Launch& launch) {
  const auto& [function, shape, parameters] = launch;
  return {function, shape.grid, {shape.threads, 1, 1}, shape.shared_bytes, parameters, {}, {}, {}};
}

}  // namespace

bool is_capturing(Stream stream) {
  static const Entry<Stream, int*> ask{"cuStreamIsCapturing"};
  int status = kNotCapturing;
  return !ask.succeeds(stream, &status) || status != kNotCapturing;
}

Graph::Graph() {
  graph_driver().current_context(&context_);
  context_id_ = id_of(context_);
  graph_driver().create(&graph_, 0);
}

Graph::~Graph() {
  try {
    if (id_of(context_) != context_id_) return;  // The GPU was reset, and the graph went with that.
    const Current current(context_);
    const Relaxed relaxed;
    if (executable_) graph_driver().destroy_executable(executable_);
    graph_driver().destroy(graph_);
  } catch (const std::runtime_error&) {
    // The context is ruined, or the process is ending.
  }
}

void Graph::append(const Launch& launch) {
  const KernelNodeParameters parameters = node_for(launch);
  void* node = nullptr;
  graph_driver().add_kernel(&node, graph_, nullptr, 0, &parameters);
  if (!nodes_.empty()) {
    const EdgeData after{}, overlapping{kProgrammaticPort, 0, kProgrammaticDependency, {}};
    const EdgeData* const edge = launch.shape.overlaps ? &overlapping : &after;
    graph_driver().add_edges(graph_, &nodes_.back(), &node, edge, 1);
  }
  nodes_.push_back(node);
}

void Graph::instantiate() {
  const Relaxed relaxed;
  void* executable = nullptr;
  graph_driver().instantiate(&executable, graph_, 0);
  executable_ = executable;
}

void Graph::replace(size_t index, const Launch& launch) {
  const KernelNodeParameters parameters = node_for(launch);
  graph_driver().replace(executable_, nodes_[index], &parameters);
}

void Graph::launch(Stream stream) const { graph_driver().launch(executable_, stream); }

}  // namespace ort_triton::cuda
