// The card's memory and pinned memory: two ranges of host addresses, so a pointer shows its kind.
//
// As in torch's caching allocator, a freed block goes back to the stream that it was allocated on,
// at once, unless `record_stream` has named others. That stream then overwrites it, as its next
// user might. All bits set is NaN as a float and -1 as an integer.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "card.h"

namespace card {
namespace {

constexpr size_t RANGE = size_t(1) << 40, ALIGNMENT = 512, PAGE = 4096;
constexpr size_t POISONED_END = 32 << 20;  // of a huge block, whose untouched pages cost nothing

struct Range {
  char* begin;
  size_t size;
  bool holds(const void* address) const { return size_t((const char*)address - begin) <= size; }
};

struct Block : Range {
  Stream* stream;  // none if it is pinned
  std::vector<Stream*> users;
  std::vector<Mark> last_uses;
  bool in_graph = false;  // then it is the graph's for good
};

struct Arena : Range {
  size_t used = 0;

  Arena() {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    begin = (char*)mmap(nullptr, size = RANGE, PROT_NONE, flags, -1, 0);
    TORCH_CHECK(begin != MAP_FAILED, "cannot reserve addresses for the emulated card");
  }

  char* take(size_t bytes) {
    const size_t page = used / PAGE * PAGE;
    TORCH_CHECK_WITH(OutOfMemoryError,
                     bytes < size - used &&
                         !mprotect(begin + page, used + bytes - page, PROT_READ | PROT_WRITE),
                     "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
    used += bytes;
    return begin + used - bytes;
  }
};

struct Memory {
  std::recursive_mutex mutex;
  Arena device, pinned;
  std::map<Stream*, std::multimap<size_t, Block*>> cached;
  std::list<Block*> still_used;  // freed, but another stream has not finished with them
  std::map<char*, std::pair<Range, bool>> foreign;  // NVSHMEM's heaps, and whether each is mapped
  int64_t allocated = 0, peak = 0, reserved = 0;
};

auto& memory = *new Memory;

void poison(Range range) {
  const size_t end = std::min(range.size, POISONED_END);
  memset(range.begin, 0xff, end);
  if (end < range.size) memset(range.begin + range.size - end, 0xff, end);
}

void cache(Block* block) {
  if (block->stream)
    when_idle(block->stream, [range = Range(*block)] { poison(range); });
  else
    poison(*block);
  memory.cached[block->stream].emplace(block->size, block);
}

void cache_finished() {
  memory.still_used.remove_if([](Block* block) {
    if (!std::all_of(block->last_uses.begin(), block->last_uses.end(), reached)) return false;
    block->last_uses.clear();
    cache(block);
    return true;
  });
}

void release(void* context) {
  auto* block = static_cast<Block*>(context);
  std::lock_guard lock(memory.mutex);
  if (block->stream) memory.allocated -= block->size;
  if (block->in_graph) return;
  if (block->users.empty()) return cache(block);
  for (Stream* user : block->users) block->last_uses.push_back(mark(user));
  block->users.clear();
  memory.still_used.push_back(block);
}

struct Allocator final : c10::Allocator {
  const bool pinned;

  explicit Allocator(bool pinned) : pinned(pinned) {}

  c10::DataPtr allocate(size_t bytes) override {
    const auto device = pinned ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, current_device());
    if (!bytes) return {nullptr, device};
    bytes = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    Stream* stream = pinned ? nullptr : current_stream(-1);
    std::lock_guard lock(memory.mutex);
    cache_finished();
    auto& cached = memory.cached[stream];
    Block* block;
    if (auto fit = cached.lower_bound(bytes); fit != cached.end() && fit->first < 2 * bytes) {
      fit = std::prev(cached.upper_bound(fit->first));  // of that size, the one freed last
      block = fit->second;
      cached.erase(fit);
    } else {
      block = new Block{{(pinned ? memory.pinned : memory.device).take(bytes), bytes}, stream};
      poison(*block);
      if (stream) memory.reserved += bytes;
    }
    block->in_graph = stream && is_capturing(stream);
    if (stream) memory.peak = std::max<int64_t>(memory.peak, memory.allocated += block->size);
    return {block->begin, block, release, device};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    if (pinned) return default_copy_data(to, from, bytes);
    enqueue(current_stream(-1), "a copy", [=] { memcpy(to, from, bytes); });
  }
};

}  // namespace

c10::Allocator* device_allocator() {
  static auto* allocator = new Allocator(false);
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new Allocator(true);
  return allocator;
}

void record_stream(const c10::DataPtr& data, Stream* stream) {
  if (data.get_deleter() != release) return;
  auto* block = static_cast<Block*>(data.get_context());
  std::lock_guard lock(memory.mutex);
  if (stream != block->stream && !std::count(block->users.begin(), block->users.end(), stream))
    block->users.push_back(stream);
}

bool is_pinned(const void* address) { return memory.pinned.holds(address); }

bool is_unmapped(const void* address) {
  std::lock_guard lock(memory.mutex);
  for (auto& [_, heap] : memory.foreign)
    if (!heap.second && heap.first.holds(address)) return true;
  return false;
}

extern "C" {

// Whether the address is one that a kernel may be given.
int64_t card_knows(const void* address) {
  std::lock_guard lock(memory.mutex);
  for (auto& [_, heap] : memory.foreign)
    if (heap.first.holds(address)) return true;
  return memory.device.holds(address) || memory.pinned.holds(address);
}

// Makes memory from elsewhere the card's. Once it is not `mapped`, using it is a fault.
void card_map(char* begin, size_t size, int64_t mapped) {
  std::lock_guard lock(memory.mutex);
  memory.foreign[begin] = {{begin, size - 1}, mapped};
}

void card_forget(char* begin) {
  std::lock_guard lock(memory.mutex);
  memory.foreign.erase(begin);
}

// Like cudaFree, it waits for the card. The addresses are not used again.
void card_empty_cache() {
  reach_all();
  std::lock_guard lock(memory.mutex);
  cache_finished();
  for (auto& [stream, blocks] : memory.cached) {
    if (!stream) continue;
    for (auto& [size, block] : blocks) {
      const size_t skipped = -size_t(block->begin) % PAGE;
      if (size > skipped)
        madvise(block->begin + skipped, (size - skipped) / PAGE * PAGE, MADV_DONTNEED);
      memory.reserved -= size;
      delete block;
    }
    blocks.clear();
  }
}

int64_t card_allocated() { return memory.allocated; }

int64_t card_peak() { return memory.peak; }

int64_t card_reserved() { return memory.reserved; }

void card_reset_peak() { memory.peak = memory.allocated; }
}

}  // namespace card
