// What the parts of the emulated card share. Functions named card_* are called from Python.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include <functional>
#include <string>

namespace at {
struct Generator;
}

namespace card {

constexpr int MAX_CARDS = 16;

// streams.cpp

struct Stream;
using Task = std::function<void()>;

// A place in a stream: all that had been queued there when the mark was taken. With no stream,
// a position is a node of the graph that is being captured.
struct Mark {
  Stream* stream = nullptr;
  uint64_t position = 0;
};

int& current_device();
Stream*& current_stream(int device);
Stream* new_stream(int device);
Stream* stream_of(c10::Stream stream);
c10::Stream torch_stream(Stream* stream);

Mark mark(Stream* stream);
Mark enqueue(Stream* stream, std::string name, Task task);
void enqueue_wait(Stream* stream, Mark other);
// Runs `task` at once if the stream is idle, and queues it otherwise.
void when_idle(Stream* stream, Task task);
bool reached(Mark mark);
bool query(Mark mark);
// Runs the stream up to the mark, and other streams as far as it waits for them.
void reach(Mark mark);
void reach_all();
// Raises what has gone wrong on the card since the last time.
void raise_fault();
// Tell Python's counters.
extern thread_local bool uncounted;
void count_sync(const char* operation);
void count_operation(const char* operation, Stream* stream);

// graphs.cpp

// For no stream, whether any is.
bool is_capturing(Stream* stream);
Mark captured_mark(Stream* stream);
Mark capture_task(Stream* stream, std::string name, Task task, size_t awaited = 0);

// memory.cpp

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
void record_stream(const c10::DataPtr& data, Stream* stream);
bool is_pinned(const void* address);
bool is_unmapped(const void* address);

// device.cpp

at::Generator default_generator(int device);
// Advances a card's generator, and gives a host generator for one operation.
at::Generator split(const at::Generator& generator);

}  // namespace card
