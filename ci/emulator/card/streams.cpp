// Streams that run late. Each is a queue, run by whichever thread needs a result from it.
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "card.h"

extern "C" {
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace card {

struct Stream {
  int device;
  int64_t id;  // 0 for a card's default stream
  std::deque<std::pair<std::string, Task>> queue;
  uint64_t issued = 0, done = 0;
  uint64_t queried = 0, promised = 0;  // see `query`
  uint64_t last_used = 0;
  bool running = false;
};

namespace {

// Never destroyed, since tensors are freed and threads run until the process is gone.
auto& mutex = *new std::mutex;
auto& progress = *new std::condition_variable;
auto& fault = *new std::string;
auto& streams = *[] {
  auto* defaults = new std::deque<Stream>;
  for (int device = 0; device < MAX_CARDS; device++) defaults->push_back({device, 0});
  return defaults;
}();
uint64_t clock;

std::atomic<void (*)(const char*)> on_sync;
std::atomic<void (*)(const char*, int64_t)> on_operation;

// Another thread may need Python to finish the task that this one waits for.
struct WithoutGil {
  void* state = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  ~WithoutGil() {
    if (state) PyEval_RestoreThread(state);
  }
};

Stream* find(int device, int64_t id) {
  std::lock_guard lock(mutex);
  return &streams.at(id ? id : device);
}

// Returns what went wrong, if anything.
std::string run(std::pair<std::string, Task> task) {
  // Whatever the calling thread is in the middle of (autograd, autocast, a mode) stays out of it.
  c10::impl::ForceDispatchKeyGuard plain(
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
          c10::python_ks);
  try {
    task.second();
    return "";
  } catch (const c10::Error& error) {
    return task.first + ": " + error.what_without_backtrace();
  } catch (const std::exception& error) {
    return task.first + ": " + error.what();
  }
}

}  // namespace

int& current_device() {
  thread_local int device = 0;
  return device;
}

Stream*& current_stream(int device) {
  thread_local Stream* current[MAX_CARDS] = {};
  if (device < 0) device = current_device();
  if (!current[device]) current[device] = find(device, 0);
  return current[device];
}

Stream* new_stream(int device) {
  std::lock_guard lock(mutex);
  streams.push_back({device < 0 ? current_device() : device, int64_t(streams.size())});
  return &streams.back();
}

Stream* stream_of(c10::Stream stream) {
  return find(stream.device_index() < 0 ? current_device() : stream.device_index(), stream.id());
}

c10::Stream torch_stream(Stream* stream) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::kCUDA, stream->device), stream->id);
}

Mark mark(Stream* stream) {
  if (is_capturing(stream)) return captured_mark(stream);
  std::lock_guard lock(mutex);
  return {stream, stream->issued};
}

Mark enqueue(Stream* stream, std::string name, Task task) {
  if (is_capturing(stream)) return capture_task(stream, std::move(name), std::move(task));
  std::lock_guard lock(mutex);
  stream->queue.emplace_back(std::move(name), std::move(task));
  stream->last_used = ++clock;
  return {stream, ++stream->issued};
}

void enqueue_wait(Stream* stream, Mark other) {
  if (!other.stream && other.position && is_capturing(nullptr))
    return void(capture_task(stream, "", nullptr, other.position));
  TORCH_CHECK(!other.stream || !is_capturing(stream),
              "CUDA error: dependency created on uncaptured work in another stream");
  if (other.stream != stream && !reached(other)) enqueue(stream, "wait", [other] { reach(other); });
}

void when_idle(Stream* stream, Task task) {
  std::lock_guard lock(mutex);
  if (stream->done == stream->issued) return task();
  stream->queue.emplace_back("", std::move(task));
  stream->issued++;
}

bool reached(Mark mark) {
  std::lock_guard lock(mutex);
  return !mark.stream || mark.stream->done >= mark.position;
}

// Asking once demands nothing. A host that asks again is polling, and so the work starts.
bool query(Mark mark) {
  if (reached(mark)) return true;
  std::lock_guard lock(mutex);
  Stream& stream = *mark.stream;
  if (stream.queried >= mark.position && stream.promised < mark.position) {
    stream.promised = mark.position;
    std::thread(reach, mark).detach();
  }
  stream.queried = std::max(stream.queried, mark.position);
  return false;
}

void reach(Mark mark) {
  if (reached(mark)) return;
  WithoutGil released;
  Stream& stream = *mark.stream;
  std::unique_lock lock(mutex);
  while (stream.done < mark.position) {
    if (stream.running) {
      progress.wait(lock);
      continue;
    }
    auto task = std::move(stream.queue.front());
    stream.queue.pop_front();
    stream.running = true;
    lock.unlock();
    const std::string problem = run(std::move(task));
    lock.lock();
    if (fault.empty()) fault = problem;
    stream.running = false;
    stream.done++;
    progress.notify_all();
  }
}

// The stream that was used last goes first: the order most likely to expose a missing wait.
void reach_all() {
  std::vector<Mark> ends;
  {
    std::lock_guard lock(mutex);
    for (Stream& stream : streams)
      if (stream.done < stream.issued) ends.push_back({&stream, stream.issued});
    std::sort(ends.begin(), ends.end(),
              [](Mark a, Mark b) { return a.stream->last_used > b.stream->last_used; });
  }
  for (Mark end : ends) reach(end);
}

void raise_fault() {
  std::string found;
  {
    std::lock_guard lock(mutex);
    found.swap(fault);
  }
  TORCH_CHECK(found.empty(), "CUDA error in ", found);
}

thread_local bool uncounted;

void count_sync(const char* operation) {
  TORCH_CHECK(!is_capturing(nullptr), "CUDA error: ", operation, " is not permitted when capturing");
  if (auto listener = on_sync.load(); listener && !uncounted) listener(operation);
}

void count_operation(const char* operation, Stream* stream) {
  if (auto listener = on_operation.load()) listener(operation, stream->id);
}

extern "C" {

void card_on_sync(void (*listener)(const char*)) { on_sync = listener; }

void card_on_operation(void (*listener)(const char*, int64_t)) { on_operation = listener; }

int64_t card_current_stream(int64_t device) { return current_stream(device)->id; }

void card_set_stream(int64_t device, int64_t id) { current_stream(device) = find(device, id); }

int64_t card_current_device() { return current_device(); }

void card_set_device(int64_t device) { current_device() = device; }

void card_reach(int64_t device, int64_t id, uint64_t position) {
  reach({find(device, id), position});
}

int64_t card_reached(int64_t device, int64_t id, uint64_t position) {
  return reached({find(device, id), position});
}

void card_reach_all() { reach_all(); }

// Queues a call of Python. Like `card_launch`, it returns the position that the stream then has.
uint64_t card_call(int64_t device, int64_t id, void (*function)(int64_t), int64_t ticket) {
  return enqueue(find(device, id), "a call", [=] { function(ticket); }).position;
}

using Entry = const char* (*)(const long long*, long long, long long, long long);

uint64_t card_launch(int64_t device, int64_t id, const char* name, Entry entry,
                     const long long* args, int64_t count, int64_t grid, int64_t block) {
  auto kernel = [=, words = std::vector(args, args + count)] {
    static auto& one_at_a_time = *new std::mutex;  // the shim's runtime has one set of fibers
    std::lock_guard lock(one_at_a_time);
    for (long long word : words)
      TORCH_CHECK(!is_unmapped((void*)word), "an illegal memory access was encountered");
    const char* problem = entry(words.data(), count, grid, block);
    TORCH_CHECK(!problem, problem);
  };
  return enqueue(find(device, id), name, kernel).position;
}
}

}  // namespace card
