// CUDA graphs for fake_cuda.cc. They must be chains of kernels, which a replay launches in order.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <vector>

#include "mock_gpus.h"

namespace {

struct NodeParameters {
  const Kernel* kernel;
  unsigned grid[3], block[3], shared_bytes;
  uint64_t** parameters;
};

struct GraphNode {
  const Kernel* kernel;
  std::vector<uint64_t> words;
  size_t index;
  bool follows = false, overlaps = false;
};

struct Chain {
  std::deque<GraphNode> nodes;
  Handle stream = 0;  // That of its first launch.
};

enum Counter { kLive, kInstantiated, kReplayed, kReplaced, kCounters };
std::atomic<int64_t> counters[kCounters];
std::atomic<int> refused_counter{kCounters};
std::atomic<bool> is_capturing;

bool count(Counter counter) { return counter != refused_counter && ++counters[counter]; }

}  // namespace

extern "C" {

int64_t fake_cuda_graph_counter(Counter counter) { return counters[counter]; }
void fake_cuda_refuse_graphs(Counter counter) { refused_counter = counter; }
void fake_cuda_pretend_to_capture(int does) { is_capturing = does; }

int cuStreamIsCapturing(Handle, int* status) { return give<int>(status, is_capturing); }

int cuGraphCreate(Chain** graph) {
  ++counters[kLive];
  return give(graph, new Chain);
}

int cuGraphAddKernelNode_v2(GraphNode** node, Chain* graph, void*, size_t,
                            const NodeParameters* given) {
  graph->nodes.push_back(
      {given->kernel, words_of(given->kernel, given->parameters), graph->nodes.size()});
  return give(node, &graph->nodes.back());
}

int cuGraphAddDependencies_v2(Chain*, GraphNode** from, GraphNode** to, const uint8_t* edge) {
  (*to)->follows = (*from)->index + 1 == (*to)->index;
  (*to)->overlaps = edge[0] && edge[2];
  return 0;
}

int cuGraphInstantiateWithFlags(Chain** executable, const Chain* graph) {
  for (const GraphNode& node : graph->nodes) {
    if (node.index && !node.follows) return kInvalidValue;
  }
  if (!count(kInstantiated)) return kInvalidValue;
  ++counters[kLive];
  return give(executable, new Chain(*graph));
}

int cuGraphExecKernelNodeSetParams_v2(Chain* executable, const GraphNode* node,
                                      const NodeParameters* given) {
  if (given->kernel != node->kernel || !count(kReplaced)) return kInvalidValue;
  return give(&executable->nodes[node->index].words, words_of(given->kernel, given->parameters));
}

// The real driver would accept a second stream, and have it wait for the first.
int cuGraphLaunch(Chain* executable, Handle stream) {
  if ((executable->stream && executable->stream != stream) || is_capturing || !count(kReplayed)) {
    return kInvalidValue;
  }
  executable->stream = stream;
  for (const GraphNode& node : executable->nodes) {
    report_launch(node.kernel, stream, node.words, node.overlaps);
  }
  return 0;
}

int cuGraphDestroy(Chain* graph) {
  --counters[kLive];
  delete graph;
  return 0;
}

int cuGraphExecDestroy(Chain* executable) { return cuGraphDestroy(executable); }
}
