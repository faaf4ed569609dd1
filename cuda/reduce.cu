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

template <class Combine, class T>
struct Term {
  Pattern pattern;
  const Total* weight;
  i64 heads;
  const T* rows;
  unsigned width;

  template <int N>
  __device__ void add(Totals<N>& totals, i64, unsigned column, i64 begin, int length) const {
    struct Message {
      Pack<T, N> values;
      Total weight;
    };
    const Weights weights(weight, heads, begin, column, width);
    sweep(
        pattern.col, begin, length,
        [&](int k, auto source) {
          return Message{load<N>(row_at(rows + column, source, width)), weights[k]};
        },
        [&](const Message& message) {
#pragma unroll
          for (int i = 0; i < N; i++)
            totals.at[i] = Combine::add(totals.at[i], message.weight, Total(message.values.at[i]));
        });
  }
};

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

// The rows go to `out`, or to `inboxes` if there are any.
template <class Combine, int N>
__device__ void reduce(Run out, Runs inboxes, i64 shift, Span span, const Total* start,
                       const Total* divisor, const Total* bias, Term<Combine, Row> a,
                       Term<Combine, Total> b) {
  reduce_rows<Combine, N>(
      span, shift, a, b,
      [&](i64 i, unsigned column) {
        return start ? load<N>(start + i * span.width + column) : filled<N>(Combine::neutral());
      },
      [&](i64 i, unsigned column, Totals<N> totals) {
#pragma unroll
        for (int j = 0; j < N; j++) {
          if (divisor) totals.at[j] /= divisor[i];
          if (bias) totals.at[j] += bias[column + j];
        }
        const i64 row = span.first + i;
        if (Combine::extreme && a.pattern.is_empty(row) && b.pattern.is_empty(row))
          totals = filled<N>(0);
        const Run run = inboxes.count ? inboxes.holding(i) : out;
        store_as(run.rounding, run.address, (i - run.first) * span.width + column, totals);
      });
}

// The bounds allow 64 registers, or 96 where the totals or the weights take twice as many. Left
// alone, the compiler saves some by loading row after row.
#define REDUCE(name, Combine, N)                                                                 \
  extern "C" __global__ void __launch_bounds__(64, sizeof(Row) == 4 ? 16 : 10)                   \
      name(char* out, i64 rounding, const Run* runs, i64 run_count, i64 shift,                   \
           const u64* failed, i64 first, i64 count, i64 width, const Total* start,               \
           const Total* divisor, const Total* bias,                                              \
           PATTERN_PARAMETERS(a), const Total* a_weight, i64 a_heads, const Row* a_rows,         \
           PATTERN_PARAMETERS(b), const Total* b_weight, i64 b_heads, const Total* b_rows) {     \
    if (is_halted(failed)) return;                                                               \
    const Span span{first, count, unsigned(width)};                                              \
    reduce<Combine, N>({0, out, rounding}, {runs, run_count}, shift, span, start, divisor, bias, \
                       {PATTERN(a), a_weight, a_heads, a_rows, span.width},                      \
                       {PATTERN(b), b_weight, b_heads, b_rows, span.width});                     \
  }
REDUCE(sum_packed, Sum, PACKED)
REDUCE(sum_single, Sum, 1)
REDUCE(max_packed, Max, PACKED)
REDUCE(max_single, Max, 1)
REDUCE(min_packed, Min, PACKED)
REDUCE(min_single, Min, 1)
