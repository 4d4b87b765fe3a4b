#include "common/launch.cuh"

namespace qk {

class Graph {
 public:
  Graph() { check_cuda(cudaGraphCreate(&nodes, 0), "creating a graph"); }
  Graph(const Graph&) = delete;

  // A replay that is under way goes on.
  ~Graph() {
    const RelaxedCapture relaxed;
    if (executable) cudaGraphExecDestroy(executable);
    cudaGraphDestroy(nodes);
  }

  cudaGraph_t nodes = nullptr;
  cudaGraphNode_t last = nullptr;
  cudaGraphExec_t executable = nullptr;
};

std::shared_ptr<Graph> new_graph() { return std::make_shared<Graph>(); }

void record(Graph& graph, const void* kernel, const LaunchShape& shape, const Gpu& gpu,
            const void* params) {
  const RelaxedCapture relaxed;
  void* arguments[] = {const_cast<void*>(params)};
  const cudaKernelNodeParams launch{const_cast<void*>(kernel),    shape.grid, shape.block,
                                    unsigned(shape.shared_bytes), arguments,  nullptr};
  cudaGraphNode_t node;
  check_cuda(cudaGraphAddKernelNode(&node, graph.nodes, nullptr, 0, &launch), "recording a kernel");
  if (shape.cluster > 1) {
    cudaLaunchAttributeValue cluster{};
    cluster.clusterDim = {unsigned(shape.cluster), 1, 1};
    check_cuda(cudaGraphKernelNodeSetAttribute(node, cudaLaunchAttributeClusterDimension, &cluster),
               "recording a cluster");
  }
  if (graph.last) {
    cudaGraphEdgeData edge{};
    if (gpu.dependent_launch) {
      edge.from_port = cudaGraphKernelNodePortProgrammatic;
      edge.type = cudaGraphDependencyTypeProgrammatic;
    }
#if CUDART_VERSION < 13000
    const auto add_edges = cudaGraphAddDependencies_v2;
#else
    const auto add_edges = cudaGraphAddDependencies;
#endif
    check_cuda(add_edges(graph.nodes, &graph.last, &node, &edge, 1), "chaining kernels");
  }
  graph.last = node;
}

void replay(Graph& graph, const Stream& stream) {
  const RelaxedCapture relaxed;
  if (!graph.executable) {
    check_cuda(cudaGraphInstantiate(&graph.executable, graph.nodes), "instantiating a graph");
  }
  check_cuda(cudaGraphLaunch(graph.executable, static_cast<cudaStream_t>(stream.handle)),
             "launching a graph");
}

}  // namespace qk
