// What every kernel uses.
#pragma once

typedef long long i64;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
// How many loads a thread has in flight before it uses the first. _launch.py has the same number.
constexpr int BATCH = 4;

__device__ inline i64 thread_number() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

__device__ inline i64 smaller(i64 a, i64 b) { return a < b ? a : b; }

// An array of int32 or int64. All threads take the same branch, so it needs no kernel of its own.
struct Index {
  const void* values;
  i64 bytes;

  __device__ i64 operator[](i64 i) const {
    return bytes == 8 ? ((const i64*)values)[i] : ((const int*)values)[i];
  }
};

// Calls DEFINE(bytes, type) for each unit in which rows of any type can be copied.
#define FOR_EACH_WORD(DEFINE) \
  DEFINE(16, uint4)           \
  DEFINE(8, uint2)            \
  DEFINE(4, unsigned)         \
  DEFINE(2, unsigned short)   \
  DEFINE(1, unsigned char)
