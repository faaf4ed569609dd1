// out[r] = (start[r] + the entries of row r of a + those of b) / divisor[r] + bias, or max or min.
#include "segments.cuh"

__device__ inline float lowest(float) { return __int_as_float(0xff800000); }
__device__ inline double lowest(double) { return lowest(0.f); }
__device__ inline i64 lowest(i64) { return -0x7fffffffffffffffll - 1; }

struct Max {
  static constexpr bool extreme = true;
  __device__ static Total neutral() { return lowest(Total()); }
  __device__ static Total add(Total total, Total weight, Total value) {
    value *= weight;
    return value > total || value != value ? value : total;
  }
};

struct Min {
  static constexpr bool extreme = true;
  __device__ static Total neutral() { return -(lowest(Total()) + 1); }
  __device__ static Total add(Total total, Total weight, Total value) {
    value *= weight;
    return value < total || value != value ? value : total;
  }
};

template <class T>
struct Term {
  Pattern pattern;
  const Total* weight;
  i64 heads;
  const T* rows;
};

template <class Combine, int N, class T>
__device__ void add_term(Pack<Total, N>& totals, const Term<T>& term, i64 row, i64 column,
                         i64 width) {
  struct Message {
    Pack<T, N> values;
    Total weight;
  };
  const Weights weights(term.weight, term.heads, column, width);
  fold<Combine>(
      totals, term.pattern, row, column, width,
      [&](i64 k, i64 source) {
        return Message{load<N>(term.rows + source * width + column), weights[k]};
      },
      [&](const Message& message) {
#pragma unroll
        for (int i = 0; i < N; i++)
          totals.at[i] = Combine::add(totals.at[i], message.weight, Total(message.values.at[i]));
      });
}

// Only sums in float32 can be rounded to a narrower type.
enum Rounding { NONE, TO_FLOAT16, TO_BFLOAT16 };

template <class T, int N>
__device__ void store_as(i64 rounding, void* out, i64 element, const Pack<T, N>& totals) {
  if constexpr (sizeof(T) == 4) {
    if (rounding == TO_FLOAT16) return store((__half*)out + element, totals);
    if (rounding == TO_BFLOAT16) return store((__nv_bfloat16*)out + element, totals);
  }
  store((T*)out + element, totals);
}

template <class Combine, int N>
__device__ void reduce(void* out, i64 rounding, i64 count, i64 width, const Total* start,
                       const Total* divisor, const Total* bias, Term<Row> a, Term<Total> b) {
  const i64 element = thread_number() * N, row = element / width, column = element - row * width;
  if (row >= count) return;
  Pack<Total, N> totals = start ? load<N>(start + element) : filled<N>(Combine::neutral());
  add_term<Combine>(totals, a, row, column, width);
  if (b.pattern.begins) add_term<Combine>(totals, b, row, column, width);
#pragma unroll
  for (int i = 0; i < N; i++) {
    if (divisor) totals.at[i] /= divisor[row];
    if (bias) totals.at[i] += bias[column + i];
  }
  if (Combine::extreme && a.pattern.is_empty(row) && b.pattern.is_empty(row)) totals = filled<N>(0);
  store_as(rounding, out, element, totals);
}

#define REDUCE(name, Combine, N)                                                                \
  extern "C" __global__ void name(                                                              \
      void* out, i64 rounding, i64 count, i64 width, const Total* start, const Total* divisor,  \
      const Total* bias, PATTERN_PARAMETERS(a), const Total* a_weight, i64 a_heads,             \
      const Row* a_rows, PATTERN_PARAMETERS(b), const Total* b_weight, i64 b_heads,             \
      const Total* b_rows) {                                                                    \
    reduce<Combine, N>(out, rounding, count, width, start, divisor, bias,                       \
                       {PATTERN(a), a_weight, a_heads, a_rows},                                 \
                       {PATTERN(b), b_weight, b_heads, b_rows});                                \
  }
REDUCE(sum_packed, Sum, PACKED)
REDUCE(sum_single, Sum, 1)
REDUCE(max_packed, Max, PACKED)
REDUCE(max_single, Max, 1)
REDUCE(min_packed, Min, PACKED)
REDUCE(min_single, Min, 1)
