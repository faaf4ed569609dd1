// Walking the rows of a sparse pattern. ROW is the type of the rows read, TOTAL that of their sums.
//
// A thread owns N adjacent columns of one result row and keeps their totals in registers. So
// neighbouring threads read neighbouring bytes at any width, and nothing needs an atomic.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common.cuh"

typedef ROW Row;
typedef TOTAL Total;

// The columns of a `_packed` kernel's thread. A `_single` kernel takes any width and alignment.
constexpr int PACKED = 16 / sizeof(Row);

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <int N, class T>
__device__ Pack<T, N> load(const T* address) {
  return *(const Pack<T, N>*)address;
}

template <class T, int N>
__device__ void store(T* address, const Pack<Total, N>& totals) {
  Pack<T, N> values;
#pragma unroll
  for (int i = 0; i < N; i++) values.at[i] = T(totals.at[i]);
  *(Pack<T, N>*)address = values;
}

template <int N>
__device__ Pack<Total, N> filled(Total value) {
  Pack<Total, N> values;
#pragma unroll
  for (int i = 0; i < N; i++) values.at[i] = value;
  return values;
}

// Spelled out, so that the bits don't depend on what the compiler chooses to fuse.
__device__ inline float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
__device__ inline double multiply_add(double a, double b, double c) { return fma(a, b, c); }
__device__ inline i64 multiply_add(i64 a, i64 b, i64 c) { return a * b + c; }

struct Sum {
  static constexpr bool extreme = false;
  __device__ static Total neutral() { return 0; }
  __device__ static Total add(Total total, Total weight, Total value) {
    return multiply_add(weight, value, total);
  }
};

// The weights that apply to one column: all ones, one per entry, or one per entry and head.
struct Weights {
  const Total* values;
  i64 heads;

  __device__ Weights(const Total* all, i64 heads, i64 column, i64 width)
      : values(heads > 1 ? all + column / (width / heads) : all), heads(heads) {}
  __device__ Total operator[](i64 entry) const { return values ? values[entry * heads] : Total(1); }
};

// Row r has the entries begins[r] to ends[r]. A long row has been cut into the pieces pieces[r] to
// pieces[r + 1], which an earlier launch has reduced to one row of `partial` each.
struct Pattern {
  const i64 *begins, *ends;
  Index col;
  const i64* pieces;
  const Total* partial;
  i64 first_piece;

  __device__ bool is_empty(i64 row) const { return !begins || begins[row] == ends[row]; }
};

#define PATTERN_PARAMETERS(p)                                                       \
  const i64 *p##_begins, const i64 *p##_ends, const void *p##_col, i64 p##_bytes,   \
      const i64 *p##_pieces, const Total *p##_partial, i64 p##_first
#define PATTERN(p) \
  Pattern { p##_begins, p##_ends, {p##_col, p##_bytes}, p##_pieces, p##_partial, p##_first }

// use(read(k, source_of(k))) for each k from begin to end, in order.
template <class SourceOf, class Read, class Use>
__device__ void sweep(i64 begin, i64 end, SourceOf source_of, Read read, Use use) {
  for (i64 k = begin; k < end; k += BATCH) {
    i64 sources[BATCH];
    decltype(read(k, k)) items[BATCH];
#pragma unroll
    for (int j = 0; j < BATCH; j++) sources[j] = source_of(smaller(k + j, end - 1));
#pragma unroll
    for (int j = 0; j < BATCH; j++) items[j] = read(smaller(k + j, end - 1), sources[j]);
#pragma unroll
    for (int j = 0; j < BATCH; j++)
      if (k + j < end) use(items[j]);
  }
}

// Combines a row into `totals`: its pieces if it is long, and else use(read(entry, its source)).
template <class Combine, int N, class Read, class Use>
__device__ void fold(Pack<Total, N>& totals, const Pattern& pattern, i64 row, i64 column,
                     i64 width, Read read, Use use) {
  if (pattern.pieces && pattern.pieces[row] < pattern.pieces[row + 1]) {
    sweep(
        pattern.pieces[row], pattern.pieces[row + 1],
        [&](i64 piece) { return piece - pattern.first_piece; },
        [&](i64, i64 place) { return load<N>(pattern.partial + place * width + column); },
        [&](const Pack<Total, N>& piece) {
#pragma unroll
          for (int i = 0; i < N; i++) totals.at[i] = Combine::add(totals.at[i], 1, piece.at[i]);
        });
  } else {
    sweep(
        pattern.begins[row], pattern.ends[row], [&](i64 k) { return pattern.col[k]; }, read, use);
  }
}
