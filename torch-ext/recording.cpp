// Recording our kernels' launches, and replaying them. The caller names each recording by a number,
// keeps alive the tensors that it uses, and passes a tensor to say which GPU it is for.
#include <map>
#include <mutex>

#include "views.h"

namespace qk::binding {
namespace {

struct Recording {
  std::shared_ptr<Graph> graph;
  std::vector<Tensor> scratch;  // the last is the largest
  MaybeTensor counters;
};

// Never destroyed, since CUDA may shut down first.
auto& recordings = *new std::map<int64_t, Recording>;
std::mutex mutex;
thread_local Recording* open_recording = nullptr;

Recording& find(int64_t name) {
  const std::lock_guard<std::mutex> lock(mutex);
  return recordings[name];
}

// Until `stop_recording`, this thread's operations launch nothing.
void start_recording(const Tensor& device, int64_t name) {
  on_gpu(device, [&](const auto&) {
    Recording& recording = find(name) = {new_graph()};
    open_recording = &recording;
  });
}

void stop_recording(const Tensor&) { open_recording = nullptr; }

void replay_recording(const Tensor& device, int64_t name) {
  const std::shared_ptr<Graph> graph = find(name).graph;
  if (!graph) refuse("name must be that of a recording, got ", name);
  on_gpu(device, [&](const auto& stream) { replay(*graph, stream); });
}

void forget_recording(const Tensor&, int64_t name) {
  if (open_recording == &find(name)) open_recording = nullptr;
  const std::lock_guard<std::mutex> lock(mutex);
  recordings.erase(name);
}

}  // namespace

Graph* graph_being_recorded() { return open_recording ? open_recording->graph.get() : nullptr; }

Tensor allocate_scratch(const Tensor& like, int64_t bytes) {
  if (!open_recording) return allocate(like, {bytes}, ScalarType::Byte);
  std::vector<Tensor>& kept = open_recording->scratch;
  if (kept.empty() || kept.back().numel() < bytes) {
    kept.push_back(allocate(like, {bytes}, ScalarType::Byte));
  }
  return kept.back();
}

int* recorded_counters(const Tensor& like, int64_t count) {
  MaybeTensor& counters = open_recording->counters;
  if (!counters) torch::stable::fill_(*(counters = allocate(like, {count}, ScalarType::Int)), 0);
  return static_cast<int*>(counters->data_ptr());
}

Operations recording_operations() {
  return {
      {"start_recording(Tensor device, int name) -> ()", TORCH_BOX(&start_recording)},
      {"stop_recording(Tensor device) -> ()", TORCH_BOX(&stop_recording)},
      {"replay_recording(Tensor device, int name) -> ()", TORCH_BOX(&replay_recording)},
      {"forget_recording(Tensor device, int name) -> ()", TORCH_BOX(&forget_recording)},
  };
}

}  // namespace qk::binding
