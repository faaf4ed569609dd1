// Dropout. Its mask is a hash of a row's key and a column: the same as in kernels/_masks.py.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common.cuh"

// What the keys of the rows are made from. Without `ids`, they have been made before.
struct Origin {
  Index ids;
  u64 offset;
  const u64 *seed, *step;  // either may be null
};

__device__ inline u64 row_key(Origin origin, i64 row) {
  u64 bits = origin.ids[row] * 0x9E3779B97F4A7C15ull + origin.offset;
  if (origin.seed) bits += *origin.seed * 0x2545F4914F6CDD1Dull;
  if (origin.step) bits += *origin.step * 0x5851F42D4C957F2Dull;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
  return bits ^ bits >> 31;
}

__device__ inline bool is_kept(u64 key, unsigned column, int threshold) {
  unsigned bits = unsigned(key) + column * 0x9E3779B9u;
  bits = (bits ^ bits >> 16) * 0x7FEB352Du ^ unsigned(key >> 32);
  return int((bits ^ bits >> 15) * 0x846CA68Bu) >= threshold;
}

// A thread takes N adjacent elements of a row. `scale` holds the bits of a double.
template <class T, class Total, int N>
__device__ void dropout(T* out, const T* x, i64 count, i64 width, u64* keys, Origin origin,
                        i64 threshold, i64 scale) {
  const i64 element = thread_number() * N, row = element / width, column = element - row * width;
  if (row >= count) return;
  Pack<T, N> values = load<N>(x + element);
  const u64 key = origin.ids.values ? row_key(origin, row) : keys[row];
  if (origin.ids.values && !column) keys[row] = key;
  const Total factor = __longlong_as_double(scale);
#pragma unroll
  for (int i = 0; i < N; i++)
    values.at[i] = T(Total(values.at[i]) * (is_kept(key, column + i, threshold) ? factor : 0));
  *(Pack<T, N>*)(out + element) = values;
}

#define KERNEL(name, T, Total, N)                                                              \
  extern "C" __global__ void name(T* out, const T* x, i64 count, i64 width, u64* keys,         \
                                  const void* ids, i64 id_bytes, u64 offset, const u64* seed,  \
                                  const u64* step, i64 threshold, i64 scale) {                 \
    dropout<T, Total, N>(out, x, count, width, keys, {{ids, id_bytes}, offset, seed, step},    \
                         threshold, scale);                                                    \
  }
#define DROPOUT(name, T, Total)                         \
  KERNEL(name##_packed, T, Total, 16 / sizeof(T))       \
  KERNEL(name##_single, T, Total, 1)
DROPOUT(dropout_float64, double, double)
DROPOUT(dropout_float32, float, float)
DROPOUT(dropout_bfloat16, __nv_bfloat16, float)
DROPOUT(dropout_float16, __half, float)
