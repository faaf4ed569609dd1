// CUDA graphs. Work on a capturing stream is written down, and each replay queues it anew.
// A stream joins the capture by waiting for an event of one that is in it.
#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "card.h"

namespace card {
namespace {

// A task, or only a wait. `previous` on its stream and `awaited` are earlier nodes; 0 is none.
struct Node {
  Stream* stream;
  std::string name;
  Task task;
  size_t previous, awaited;
};

struct Graph {
  Stream* origin;
  std::vector<Node> nodes;  // the first stands for none
  std::map<Stream*, size_t> last;
};

auto& mutex = *new std::recursive_mutex;
Graph* capture;

}  // namespace

bool is_capturing(Stream* stream) {
  std::lock_guard lock(mutex);
  return capture && (!stream || capture->last.count(stream));
}

Mark captured_mark(Stream* stream) {
  std::lock_guard lock(mutex);
  return {nullptr, capture->last.at(stream)};
}

Mark capture_task(Stream* stream, std::string name, Task task, size_t awaited) {
  std::lock_guard lock(mutex);
  capture->nodes.push_back({stream, std::move(name), std::move(task), capture->last[stream], awaited});
  return {nullptr, capture->last[stream] = capture->nodes.size() - 1};
}

extern "C" {

int64_t card_is_capturing() { return is_capturing(current_stream(-1)); }

Graph* card_begin_capture() {
  std::lock_guard lock(mutex);
  capture = new Graph{current_stream(-1), {Node{}}};
  capture_task(capture->origin, "", nullptr);
  return capture;
}

// Whether the first stream has waited for all the work of the others.
int64_t card_end_capture() {
  std::lock_guard lock(mutex);
  const Graph& graph = *std::exchange(capture, nullptr);
  std::vector<bool> joined(graph.nodes.size());
  joined[graph.last.at(graph.origin)] = true;
  for (size_t n = joined.size() - 1; n; n--) {
    if (joined[n]) joined[graph.nodes[n].previous] = joined[graph.nodes[n].awaited] = true;
    if (!joined[n] && graph.nodes[n].task) return false;
  }
  return true;
}

// On the current stream, and on new ones for the branches. Gives the position of its end.
uint64_t card_replay(const Graph* graph) {
  std::map<Stream*, Stream*> streams = {{graph->origin, current_stream(-1)}};
  std::vector<Mark> marks(graph->nodes.size());
  for (size_t n = 1; n < marks.size(); n++) {
    const Node& node = graph->nodes[n];
    Stream*& stream = streams[node.stream];
    if (!stream) stream = new_stream(-1);
    enqueue_wait(stream, marks[node.awaited]);
    marks[n] = node.task ? enqueue(stream, node.name, node.task) : mark(stream);
  }
  return mark(current_stream(-1)).position;
}
}

}  // namespace card
