// Runs a CUDA grid on one CPU thread, and NVSHMEM's device calls between processes.
//
// Warps run one after another, last first. Their lanes are fibers that take turns at each warp-wide
// call. NVSHMEM is as strict here as over a network: a non-blocking transfer moves nothing until
// the next quiet, and its local buffer must be in the symmetric heap.
#include <time.h>
#include <ucontext.h>

#include <vector>

#include "shim.h"
// shim.h comes first, as it does for a kernel.
#include "device/nvshmem_defines.h"
#include "device/nvshmemx_defines.h"

namespace {

constexpr int LANES = 32;

struct Lane {
  ucontext_t context;
  int site;  // of the warp-wide call that it waits in; 0 once it has returned
  alignas(16) char stack[1 << 16];
};

Lane lanes[LANES];
ucontext_t scheduler;
uint64_t brought[LANES], taken[LANES];
void (*body)(const long long*);
const long long* arguments;
const char* fault;
long long warps_left;
int next_lane;
bool suspended;

struct Transfer {
  char* to;
  const char* from;
  size_t bytes;
};

std::vector<Transfer> pending;
std::vector<char*> heaps;
size_t heap_bytes;
int my_pe;

void enter(int lane) {
  const long long first = (warps_left - 1) * LANES;
  blockIdx.x = first / blockDim.x;
  threadIdx.x = first % blockDim.x + lane;
}

// A fiber goes from thread to thread until one suspends, so most kernels never switch context.
void run_threads() {
  do {
    const int lane = next_lane++;
    enter(lane);
    body(arguments);
    lanes[lane].site = 0;
    if (next_lane == LANES && !suspended) next_lane = 0, warps_left--;
  } while (!suspended && warps_left);
}

void finish_warp() {
  while (!fault) {
    for (const Lane& lane : lanes)
      if (lane.site != lanes[0].site) fault = "the lanes of a warp diverge at a warp-wide call";
    if (!lanes[0].site) break;
    memcpy(taken, brought, sizeof taken);
    for (int lane = LANES - 1; lane >= 0 && !fault; lane--) {
      enter(lane);
      swapcontext(&scheduler, &lanes[lane].context);
    }
  }
  warps_left--, next_lane = 0, suspended = false;
}

bool in_heap(const void* address, size_t bytes) {
  if (heaps.empty()) shim_fault("NVSHMEM is not running");
  const size_t offset = (const char*)address - heaps[my_pe];
  return offset < heap_bytes && bytes <= heap_bytes - offset;
}

char* on_pe(const void* address, size_t bytes, int pe) {
  if (!in_heap(address, bytes)) shim_fault("a remote address outside the symmetric heap");
  if (pe < 0 || pe >= (int)heaps.size()) shim_fault("no such PE");
  return heaps[pe] + ((const char*)address - heaps[my_pe]);
}

void check_local(const void* address, size_t bytes) {
  if (!in_heap(address, bytes)) shim_fault("a local buffer outside the symmetric heap");
}

}  // namespace

extern "C" {

Dim threadIdx, blockIdx, blockDim, gridDim;
DeviceState nvshmemi_device_state_d;

const char* shim_run(void (*thread)(const long long*), const long long* args, long long grid,
                     long long block) {
  if (grid < 1 || grid >= 1ll << 31 || block < 1 || block > 1024 || block % LANES)
    return "a bad grid or block size";
  body = thread, arguments = args, fault = nullptr, gridDim.x = grid, blockDim.x = block;
  warps_left = grid * block / LANES, next_lane = 0, suspended = false;
  while (warps_left && !fault) {
    Lane& lane = lanes[next_lane];
    getcontext(&lane.context);
    lane.context.uc_stack = {lane.stack, 0, sizeof lane.stack};
    lane.context.uc_link = &scheduler;
    makecontext(&lane.context, run_threads, 0);
    swapcontext(&scheduler, &lane.context);
    if (next_lane == LANES) finish_warp();
  }
  return fault;
}

const uint64_t* shim_exchange(int site, uint64_t word) {
  const int lane = threadIdx.x % LANES;
  lanes[lane].site = site, brought[lane] = word, suspended = true;
  swapcontext(&lanes[lane].context, &scheduler);
  return taken;
}

void shim_fault(const char* message) {
  fault = message;
  setcontext(&scheduler);
  __builtin_unreachable();
}

long long nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}

void __nanosleep(unsigned) {
  const timespec nap = {0, 100000};
  nanosleep(&nap, nullptr);
}

void shim_join(int pe, int count, char* const* bases, size_t bytes) {
  my_pe = pe, heap_bytes = bytes;
  heaps.assign(bases, bases + count);
  pending.clear();
  static long counter;
  nvshmemi_device_state_d.sync_counter = &counter;
}

void nvshmem_quiet() {
  for (const Transfer& transfer : pending) memcpy(transfer.to, transfer.from, transfer.bytes);
  pending.clear();
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

int nvshmem_uint64_test(uint64_t* cell, int comparison, uint64_t value) {
  if (comparison != NVSHMEM_CMP_GE) shim_fault("a comparison that is not emulated");
  return __atomic_load_n((uint64_t*)on_pe(cell, 8, my_pe), __ATOMIC_ACQUIRE) >= value;
}

void nvshmemx_putmem_nbi_block(void* remote, const void* local, size_t bytes, int pe) {
  check_local(local, bytes);
  if (threadIdx.x == 0) pending.push_back({on_pe(remote, bytes, pe), (const char*)local, bytes});
}

void nvshmemx_signal_op(uint64_t* cell, uint64_t value, int operation, int pe) {
  if (operation != NVSHMEM_SIGNAL_SET) shim_fault("a signal operation that is not emulated");
  if (!pending.empty()) shim_fault("a signal overtakes a put");
  __atomic_store_n((uint64_t*)on_pe(cell, 8, pe), value, __ATOMIC_RELEASE);
}
}
