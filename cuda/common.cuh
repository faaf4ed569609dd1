// What every kernel uses.
#pragma once

typedef long long i64;
typedef unsigned long long u64;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
// How many loads a thread has in flight before it uses the first. _launch.py has the same number.
constexpr int BATCH = 4;

// A kernel whose grid may be capped steps through its work by thread_count().
__device__ inline i64 thread_number() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline i64 thread_count() { return (i64)gridDim.x * blockDim.x; }

__device__ inline i64 smaller(i64 a, i64 b) { return a < b ? a : b; }

// An array of int32 or int64. All threads take the same branch, so it needs no kernel of its own.
struct Index {
  const void* values;
  i64 bytes;

  __device__ i64 operator[](i64 i) const {
    return bytes == 8 ? ((const i64*)values)[i] : ((const int*)values)[i];
  }
};

// N adjacent elements, which move in loads and stores of up to 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <int N, class T>
__device__ Pack<T, N> load(const T* address) {
  return *(const Pack<T, N>*)address;
}

// Consecutive rows in one rank's memory, from row `first` up to the next run's first.
// `rounding` is the type that a sum is stored in there: see reduce.cu.
struct Run {
  i64 first;
  char* address;
  i64 rounding;
};

// Rows that are spread over the memory of several ranks, such as the inboxes of all peers.
struct Runs {
  const Run* runs;
  i64 count;

  // The last run that begins at or before `row`, which passes over those with no rows.
  __device__ Run holding(i64 row) const {
    int low = 0, high = count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (runs[middle].first <= row ? low : high) = middle;
    }
    return runs[low];
  }
};

// After a failed meeting, a peer may still be reading its inbox, so nothing more is sent.
__device__ inline bool is_halted(const u64* failed) { return failed && *failed; }

// The i-th of `count` rows, starting from row `shift`. Each sender starts with the rows for the
// next rank, so that not all write to one peer at once.
__device__ inline i64 rotated(i64 i, i64 shift, i64 count) {
  return i + shift < count ? i + shift : i + shift - count;
}
