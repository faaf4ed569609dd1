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

// Completes the transfers that this PE has issued, for all lanes of the warp.
__device__ inline void quiet_warp() {
  __syncwarp();
  if (threadIdx.x % WARP == 0) nvshmem_quiet();
  __syncwarp();
}

// The last PE whose rows begin at or before `id`, which passes over those with none.
__device__ inline int owner_of(i64 id, const i64* offsets, int size) {
  int low = 0, high = size;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (offsets[middle] <= id ? low : high) = middle;
  }
  return low;
}

// out[i] = the global row ids[i], or zeros for -1. Each peer has its rows in `window`.
//
// A warp takes WARP rows at a time, and each lane finds one of them. Rows of a peer that isn't
// mapped pass through the warp's own part of `staging`, since a get must land in symmetric memory.
template <class Word>
__device__ void fetch(Word* out, const i64* ids, i64 count, i64 words, const i64* offsets, int rank,
                      int size, const Word* own, const Word* window, Word* staging) {
  const int lane = threadIdx.x % WARP;
  const i64 warp = thread_number() / WARP, stride = (i64)gridDim.x * blockDim.x;
  for (i64 first = warp * WARP; first < count; first += stride) {
    const i64 id = first + lane < count ? ids[first + lane] : -1;
    const int owner = id < 0 ? rank : owner_of(id, offsets, size);
    const i64 place = (id - offsets[owner]) * words;
    const Word* source = id < 0 ? nullptr : own + place;
    if (owner != rank) source = (const Word*)nvshmem_ptr(window + place, owner);

    const unsigned unmapped = __ballot_sync(ALL_LANES, id >= 0 && !source);
    if (unmapped) {
      Word* landing = staging + warp * WARP * words;
      for (unsigned left = unmapped; left; left &= left - 1) {
        const int row = __ffs(left) - 1;
        const Word* remote = window + __shfl_sync(ALL_LANES, place, row);
        nvshmemx_getmem_nbi_warp(landing + row * words, remote, words * sizeof(Word),
                                 __shfl_sync(ALL_LANES, owner, row));
      }
      quiet_warp();
      if (unmapped >> lane & 1) source = landing + lane * words;
    }

    // The rows are one run of words to the warp, so narrow rows leave no lane idle.
    const i64 run = smaller(WARP, count - first) * words;
    for (i64 base = 0; base < run; base += BATCH * WARP) {
      Word values[BATCH];
#pragma unroll
      for (int j = 0; j < BATCH; j++) {
        const i64 at = smaller(base + j * WARP + lane, run - 1), row = at / words;
        const Word* from = (const Word*)__shfl_sync(ALL_LANES, (i64)source, (int)row);
        // Past L1, which may still hold what an earlier get left in `staging`.
        values[j] = from ? __ldcg(from + (at - row * words)) : Word{};
      }
#pragma unroll
      for (int j = 0; j < BATCH; j++)
        if (const i64 at = base + j * WARP + lane; at < run)
          __stcs(out + first * words + at, values[j]);
    }
    __syncwarp();
  }
}

#define FETCH(BYTES, Word)                                                                      \
  extern "C" __global__ void fetch_##BYTES(Word* out, const i64* ids, i64 count, i64 words,     \
                                           const i64* offsets, i64 rank, i64 size,              \
                                           const Word* own, const Word* window, Word* staging) {\
    fetch(out, ids, count, words, offsets, rank, size, own, window, staging);                   \
  }
FOR_EACH_WORD(FETCH)

// Sends symmetric memory to a peer that isn't mapped, a chunk per block. The next meeting or
// barrier completes it.
extern "C" __global__ void put(char* target, const char* source, i64 bytes, i64 chunk, i64 pe) {
  const i64 at = blockIdx.x * chunk;
  nvshmemx_putmem_nbi_block(target + at, source + at, smaller(chunk, bytes - at), pe);
}

__device__ inline bool arrives(uint64_t* cell, i64 count, i64 patience_ns,
                               const volatile i64* gone) {
  const i64 began = nanoseconds();
  for (unsigned spins = 1; !nvshmem_uint64_test(cell, NVSHMEM_CMP_GE, count); spins++) {
    // `gone` is across the bus, so look rarely. A peer may signal and then leave.
    if (spins % 256 == 0 && (*gone || nanoseconds() - began > patience_ns))
      return nvshmem_uint64_test(cell, NVSHMEM_CMP_GE, count);
    __nanosleep(50);
  }
  return true;
}

// One warp. Tells every peer that this stream has reached meeting `count`, with all its writes
// and puts complete, and waits to hear the same from each.
//
// `cells` is symmetric: a counter per PE, then whether a meeting has failed. `gone` and `late` are
// host memory with a word per PE: the host sets the first to end a wait, and reads the second.
// From the first failure on, nothing is signalled or awaited, and the rows that the meeting was to
// deliver are filled with NaN so that they can't pass for a result.
extern "C" __global__ void meet(uint64_t* cells, i64 rank, i64 size, i64 count, i64 patience_ns,
                                const volatile i64* gone, volatile i64* late,
                                unsigned char* delivered, i64 bytes) {
  const int lane = threadIdx.x;
  bool failed = cells[size];
  if (!failed) {
    quiet_warp();
    for (int peer = lane; peer < size; peer += WARP)
      if (peer != rank) nvshmemx_signal_op(cells + rank, count, NVSHMEM_SIGNAL_SET, peer);
    __syncwarp();
    for (int peer = lane; peer < size; peer += WARP) {
      if (peer != rank && !arrives(cells + peer, count, patience_ns, gone + peer)) {
        late[peer] = 1;
        failed = true;
      }
    }
  }
  if (__ballot_sync(ALL_LANES, failed)) {
    if (lane == 0) cells[size] = 1;
    for (i64 at = lane; at < bytes; at += WARP) delivered[at] = 0xff;
  } else {
    quiet_warp();  // this may be the last meeting, and a signal in flight would end with the process
  }
}
