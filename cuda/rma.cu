// The kernels that call NVSHMEM. A PE is a rank of the graph group.
// nvshmem.h itself does not compile under NVRTC.
#include <device/nvshmem_defines.h>
#include <device/nvshmemx_defines.h>

#include "common.cuh"

#ifdef __CUDA_ARCH__
__device__ inline i64 nanoseconds() {
  i64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
#endif

// Whether NVSHMEM's set-up got as far as its teams. Its status says "ready" before that.
extern "C" __global__ void probe(i64* ready) {
  if (!threadIdx.x) *ready = nvshmemi_device_state_d.sync_counter != nullptr;
}

// Completes the transfers that this PE has issued, for all lanes of the warp.
__device__ inline void quiet_warp() {
  __syncwarp();
  if (threadIdx.x % WARP == 0) nvshmem_quiet();
  __syncwarp();
}

// Rows in this PE's symmetric memory, for a peer that isn't mapped.
struct Put {
  char* target;
  const char* source;
  i64 bytes, pe;
};

// One warp, since it only hands requests to the network. A quiet or a barrier completes them.
__device__ inline void start_puts(const Put* puts, i64 count) {
  for (const Put* put = puts; put < puts + count; put++)
    nvshmemx_putmem_nbi_block(put->target, put->source, put->bytes, put->pe);
}

extern "C" __global__ void put(const Put* puts, i64 count) { start_puts(puts, count); }

// What a PE and its host share about one peer, in pinned host memory.
struct Report {
  i64 gone;     // set by the host, to end a wait
  i64 trouble;  // set by the device
  i64 busy;     // in a PE's own report: which meeting it is in, as its signal; else 0
};
enum Trouble { FINE, LATE, IN_ANOTHER_EXCHANGE };

// A signal is the number of the meeting, and then the tag of the exchange.
constexpr int TAG_BITS = 16;

__device__ inline Trouble await(uint64_t* cell, uint64_t signal, i64 deadline_ns,
                                const volatile i64* gone) {
  const auto arrived = [&] {
    return nvshmem_uint64_test(cell, NVSHMEM_CMP_GE, signal >> TAG_BITS << TAG_BITS);
  };
  for (unsigned spins = 1; !arrived(); spins++) {
    // `gone` is across the bus, so look rarely. A peer may signal and then leave.
    if (spins % 256 == 0 && (*gone || nanoseconds() > deadline_ns) && !arrived()) return LATE;
    __nanosleep(50);
  }
  return *(volatile uint64_t*)cell == signal ? FINE : IN_ANOTHER_EXCHANGE;
}

// The symmetric state of the meetings. It is on the device so that a CUDA graph can replay them.
struct Cells {
  uint64_t meetings, failed;
  uint64_t signals[1];  // two per PE, used in turn, since a peer can be one meeting ahead
};

// One warp. Starts the puts, tells every peer that this stream has reached the meeting with all
// its writes and puts complete, and waits to hear the same from each.
//
// From the first failure on, nothing is sent or awaited, and the rows that the meeting was to
// deliver are filled with NaN so that they can't pass for a result.
extern "C" __global__ void meet(Cells* cells, i64 rank, i64 size, i64 tag, i64 patience_ns,
                                volatile Report* reports, const Put* puts, i64 put_count,
                                unsigned char* delivered, i64 bytes) {
  const int lane = threadIdx.x;
  const uint64_t number = cells->meetings + 1, signal = number << TAG_BITS | tag;
  uint64_t* signals = cells->signals + number % 2 * size;
  bool failed = cells->failed;
  if (!failed) {
    if (lane == 0) reports[rank].busy = signal;
    start_puts(puts, put_count);
    quiet_warp();
    for (int peer = lane; peer < size; peer += WARP)
      if (peer != rank) nvshmemx_signal_op(signals + rank, signal, NVSHMEM_SIGNAL_SET, peer);
    __syncwarp();
    const i64 deadline_ns = nanoseconds() + patience_ns;
    for (int peer = lane; peer < size; peer += WARP) {
      if (peer == rank) continue;
      if (const Trouble trouble = await(signals + peer, signal, deadline_ns, &reports[peer].gone)) {
        reports[peer].trouble = trouble;
        failed = true;
      }
    }
  }
  failed = __ballot_sync(ALL_LANES, failed);
  if (!failed) quiet_warp();  // after the last meeting, a signal in flight would end with the process
  if (lane == 0) cells->meetings = number, cells->failed = failed, reports[rank].busy = 0;
  if (failed)
    for (i64 at = lane; at < bytes; at += WARP) delivered[at] = 0xff;
}
