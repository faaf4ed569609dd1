// Walking the rows of a sparse pattern. ROW is the type of the rows read, TOTAL that of their sums.
//
// A thread owns N adjacent columns of one result row and keeps their totals in registers. So
// neighbouring threads read neighbouring bytes at any width, and no sum needs an atomic.
//
// A long row is cut into pieces, which the first threads of the grid reduce. Whichever thread
// finishes a row's last piece then combines all of them, in order: timing cannot change a bit.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common.cuh"

typedef ROW Row;
typedef TOTAL Total;

// The columns of a `_packed` kernel's thread. A `_single` kernel takes any width and alignment.
constexpr int PACKED = 16 / sizeof(Row);

template <int N>
using Totals = Pack<Total, N>;

template <class T, int N>
__device__ void store(T* address, const Totals<N>& totals) {
  Pack<T, N> values;
#pragma unroll
  for (int i = 0; i < N; i++) values.at[i] = T(totals.at[i]);
  *(Pack<T, N>*)address = values;
}

template <int N>
__device__ Totals<N> filled(Total value) {
  Totals<N> values;
#pragma unroll
  for (int i = 0; i < N; i++) values.at[i] = value;
  return values;
}

// Row `row` of a matrix whose rows are under 4 GiB. With a 32-bit row this is one instruction.
template <class T, class Number>
__device__ const T* row_at(const T* matrix, Number row, unsigned width) {
  return (const T*)((const char*)matrix + (u64)row * unsigned(width * sizeof(T)));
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

// The weights of one column, from entry `first` on: all ones, one per entry, or per entry and head.
struct Weights {
  const Total* values;
  unsigned heads;
  bool given;

  __device__ Weights(const Total* all, unsigned heads, i64 first, unsigned column, unsigned width)
      : values(all + first * heads + (heads > 1 ? column / (width / heads) : 0)),
        heads(heads),
        given(all) {}
  __device__ Total operator[](unsigned k) const { return given ? *row_at(values, k, heads) : 1; }
};

// Row r has the entries ptr[r] to ptr[r + 1]. If it is long, they are cut into the pieces
// pieces[r] to pieces[r + 1].
struct Pattern {
  const i64* ptr;  // null: there is no pattern
  Index col;
  i64 piece_count;  // may be an upper bound; if 0, the members below are null
  const i64* pieces;
  const i64* row_of;   // of each piece; past the last row, for a piece that doesn't exist
  unsigned* finished;  // how many of a row's pieces are, per thread of the row; 0 between launches
  Total* partial;      // a row for each piece

  __device__ bool is_empty(i64 row) const { return !ptr || ptr[row] == ptr[row + 1]; }
  __device__ int pieces_of(i64 row) const { return piece_count ? pieces[row + 1] - pieces[row] : 0; }
};

#define PATTERN_PARAMETERS(p)                                                                  \
  const i64 *p##_ptr, const void *p##_col, i64 p##_bytes, i64 p##_count, const i64 *p##_pieces, \
      const i64 *p##_row_of, unsigned *p##_finished, Total *p##_partial
#define PATTERN(p) \
  Pattern { p##_ptr, {p##_col, p##_bytes}, p##_count, p##_pieces, p##_row_of, p##_finished, p##_partial }

// use(read(k, col[begin + k])) for each k below `length`, in order.
template <class Read, class Use>
__device__ void sweep(Index col, i64 begin, int length, Read read, Use use) {
  if (col.bytes == 8) {  // only with 2^31 source rows or more
#pragma unroll 1
    for (int k = 0; k < length; k++) use(read(k, col[begin + k]));
    return;
  }
  const unsigned* cols = (const unsigned*)col.values + begin;
  using Item = decltype(read(0, 0u));
  constexpr int BATCH = sizeof(Item) > 32 ? ::BATCH / 2 : ::BATCH;  // such items take two loads
  // The next batch's sources are loaded along with this batch's rows, so only one load is awaited.
  unsigned sources[BATCH];
  Item items[BATCH];
#pragma unroll
  for (int j = 0; j < BATCH; j++) sources[j] = j < length ? cols[j] : 0;
  int k = 0;
#pragma unroll 1
  for (; k + BATCH <= length; k += BATCH) {
#pragma unroll
    for (int j = 0; j < BATCH; j++) items[j] = read(k + j, sources[j]);
#pragma unroll
    for (int j = 0; j < BATCH; j++)
      if (k + BATCH + j < length) sources[j] = cols[k + BATCH + j];
#pragma unroll
    for (int j = 0; j < BATCH; j++) use(items[j]);
  }
#pragma unroll
  for (int j = 0; j < BATCH - 1; j++)
    if (k + j < length) items[j] = read(k + j, sources[j]);
#pragma unroll
  for (int j = 0; j < BATCH - 1; j++)
    if (k + j < length) use(items[j]);
}

// The result rows `first` to `first + count` of a launch, and where in them a thread works.
struct Span {
  i64 first, count;
  unsigned width;
};

// A term has a `pattern`, and `add(totals, row, column, begin, length)` for some of a row's entries.
struct NoTerm {
  Pattern pattern{};
  template <int N>
  __device__ void add(Totals<N>&, i64, unsigned, i64, int) const {}
};

// Reduces a piece into its row of `partial`. Returns its row, or -1 if that is not in the span.
template <class Combine, int N, class Term>
__device__ i64 reduce_piece(const Term& term, i64 piece, unsigned column, Span span) {
  const Pattern& p = term.pattern;
  const i64 row = p.row_of[piece];
  if (row < span.first || row >= span.first + span.count) return -1;
  const i64 length = p.ptr[row + 1] - p.ptr[row], count = p.pieces_of(row);
  const i64 step = (length + count - 1) / count, skipped = (piece - p.pieces[row]) * step;
  Totals<N> totals = filled<N>(Combine::neutral());
  term.add(totals, row, column, p.ptr[row] + skipped, smaller(step, length - skipped));
  store(p.partial + piece * span.width + column, totals);
  return row;
}

#ifdef __CUDA_ARCH__
// atomicInc, after this thread's earlier writes. __threadfence() would also empty the L1 cache.
__device__ inline unsigned increment_after_writes(unsigned* counter, unsigned last) {
  unsigned old;
  asm volatile("atom.release.gpu.inc.u32 %0, [%1], %2;"
               : "=r"(old)
               : "l"(counter), "r"(last)
               : "memory");
  return old;
}
#endif

// Counts one more finished piece of a row. The last count resets the counter for the next launch.
template <int N>
__device__ bool is_last_piece(const Pattern& a, const Pattern& b, i64 row, unsigned column,
                              unsigned width) {
  const unsigned last = a.pieces_of(row) + b.pieces_of(row) - 1;
  unsigned* counters = a.pieces_of(row) ? a.finished + a.pieces[row] * (width / N)
                                        : b.finished + b.pieces[row] * (width / N);
  if (increment_after_writes(counters + column / N, last) != last) return false;
  __threadfence();  // the other threads' pieces are read after this
  return true;
}

// Combines a term's row into `totals`: its finished pieces if it is long, and else its entries.
template <class Combine, int N, class Term>
__device__ void add_row(Totals<N>& totals, const Term& term, i64 row, unsigned column,
                        unsigned width) {
  const Pattern& p = term.pattern;
  if (!p.ptr) return;
  const int count = p.pieces_of(row);
  if (!count) return term.add(totals, row, column, p.ptr[row], p.ptr[row + 1] - p.ptr[row]);
  const Total* partial = p.partial + p.pieces[row] * width + column;
#pragma unroll (32 / sizeof(Totals<N>) > 1 ? 4 : 2)
  for (unsigned piece = 0; piece < count; piece++) {
    const Totals<N> values = load<N>(row_at(partial, piece, width));
#pragma unroll
    for (int i = 0; i < N; i++) totals.at[i] = Combine::add(totals.at[i], 1, values.at[i]);
  }
}

// For each N columns of each row i of the span: finish(i, column, start(i, column) + a + b).
// There is a task for each N columns of each piece of `a`, each piece of `b` and each row.
template <class Combine, int N, class A, class B, class Start, class Finish>
__device__ void reduce_rows(Span span, i64 shift, const A& a, const B& b, Start start,
                            Finish finish) {
  const unsigned per_row = span.width / N;
  const i64 of_a = a.pattern.piece_count, pieces = of_a + b.pattern.piece_count;
  for (i64 task = thread_number(); task < (pieces + span.count) * per_row; task += thread_count()) {
    const i64 place = task / per_row;
    const unsigned column = (task - place * per_row) * N;
    i64 row;
    if (place < pieces) {
      row = place < of_a ? reduce_piece<Combine, N>(a, place, column, span)
                         : reduce_piece<Combine, N>(b, place - of_a, column, span);
      if (row < 0 || !is_last_piece<N>(a.pattern, b.pattern, row, column, span.width)) continue;
    } else {
      row = span.first + rotated(place - pieces, shift, span.count);
      if (a.pattern.pieces_of(row) || b.pattern.pieces_of(row)) continue;
    }
    Totals<N> totals = start(row - span.first, column);
    add_row<Combine>(totals, a, row, column, span.width);
    add_row<Combine>(totals, b, row, column, span.width);
    finish(row - span.first, column, totals);
  }
}
