// The kernels of aggregation's derivatives: a dot product per edge, and sums over tied messages.
// A message is tied where scale[e] * x[u] == y[v], for the maxima or minima y.
#include "segments.cuh"

__device__ inline bool is_tied(Total message, Total chosen) {
  return message == chosen || (message != message && chosen != chosen);
}

struct Ties {
  const Total *x, *scale;
  i64 heads;
  const Total* y;
};

// The rows of the pattern are destinations, or sources if `transposed`.
struct TiedTerm {
  Pattern pattern;
  const Total* weight;
  i64 heads;
  const Total* rows;
  unsigned width;
  Ties ties;
  bool transposed;

  template <int N>
  __device__ void add(Totals<N>& totals, i64 row, unsigned column, i64 begin, int length) const {
    struct Message {
      Totals<N> values, far;
      Total weight, scale;
    };
    const Weights weights(weight, heads, begin, column, width);
    const Weights scales(ties.scale, ties.heads, begin, column, width);
    const Total* far = (transposed ? ties.y : ties.x) + column;
    const Totals<N> near = load<N>(row_at((transposed ? ties.x : ties.y) + column, row, width));
    sweep(
        pattern.col, begin, length,
        [&](int k, auto source) {
          return Message{load<N>(row_at(rows + column, source, width)),
                         load<N>(row_at(far, source, width)), weights[k], scales[k]};
        },
        [&](const Message& message) {
#pragma unroll
          for (int i = 0; i < N; i++) {
            const Total sent = transposed ? near.at[i] : message.far.at[i];
            const Total chosen = transposed ? message.far.at[i] : near.at[i];
            if (is_tied(message.scale * sent, chosen))
              totals.at[i] = Sum::add(totals.at[i], message.weight, message.values.at[i]);
          }
        });
  }
};

template <int N>
__device__ void tied_sum(Total* out, i64 count, TiedTerm term) {
  reduce_rows<Sum, N>(
      {0, count, term.width}, 0, term, NoTerm{}, [](i64, unsigned) { return filled<N>(0); },
      [&](i64 row, unsigned column, Totals<N> sums) { store(out + row * term.width + column, sums); });
}

// A team of 2^team_log threads takes one head of BATCH entries, so a hub costs what any row does.
template <int N, bool TIED>
__device__ void edge_dot(Total* out, i64 entries, i64 width, i64 heads, i64 team_log, Index row_of,
                         Index col, const Total* at_rows, const Total* at_cols, Ties ties) {
  const i64 task = thread_number() >> team_log, first = task / heads * BATCH, head = task % heads;
  const i64 part = width / heads;
  const int team = 1 << team_log, lane = threadIdx.x & (team - 1);
  i64 here[BATCH], there[BATCH];
  Total dots[BATCH], scale[BATCH];
#pragma unroll
  for (int j = 0; j < BATCH; j++) {  // threads past the end repeat an entry: all must shuffle
    const i64 k = smaller(first + j, entries - 1);
    here[j] = row_of[k] * width + head * part;
    there[j] = col[k] * width + head * part;
    scale[j] = TIED ? Weights(ties.scale, ties.heads, k, head * part, width)[0] : 1;
    dots[j] = 0;
  }
  for (i64 at = lane * N; at < part; at += team * N) {
#pragma unroll
    for (int j = 0; j < BATCH; j++) {
      const Totals<N> a = load<N>(at_rows + here[j] + at), b = load<N>(at_cols + there[j] + at);
      const Totals<N> sent = TIED ? load<N>(ties.x + there[j] + at) : a;
      const Totals<N> chosen = TIED ? load<N>(ties.y + here[j] + at) : a;
#pragma unroll
      for (int i = 0; i < N; i++)
        if (!TIED || is_tied(scale[j] * sent.at[i], chosen.at[i]))
          dots[j] = multiply_add(a.at[i], b.at[i], dots[j]);
    }
  }
#pragma unroll
  for (int j = 0; j < BATCH; j++) {
    for (int gap = team / 2; gap; gap /= 2) dots[j] += __shfl_xor_sync(ALL_LANES, dots[j], gap);
    if (lane == 0 && first + j < entries) out[(first + j) * heads + head] = dots[j];
  }
}

#define TIES_PARAMETERS const Total *x, const Total *scale, i64 scale_heads, const Total *y

#define TIED_SUM(name, N)                                                                      \
  extern "C" __global__ void __launch_bounds__(64, 8)                                          \
      name(Total* out, i64 count, i64 width, PATTERN_PARAMETERS(a), const Total* weight,       \
           i64 heads, const Total* rows, TIES_PARAMETERS, i64 transposed) {                    \
    const Ties ties{x, scale, scale_heads, y};                                                 \
    tied_sum<N>(out, count,                                                                    \
                {PATTERN(a), weight, heads, rows, unsigned(width), ties, bool(transposed)});   \
  }
TIED_SUM(tied_sum_packed, PACKED)
TIED_SUM(tied_sum_single, 1)

#define EDGE_DOT(name, N, TIED)                                                                \
  extern "C" __global__ void name(Total* out, i64 entries, i64 width, i64 heads, i64 team_log, \
                                  const void* row_of, i64 row_bytes, const void* col,          \
                                  i64 col_bytes, const Total* at_rows, const Total* at_cols,   \
                                  TIES_PARAMETERS) {                                           \
    edge_dot<N, TIED>(out, entries, width, heads, team_log, {row_of, row_bytes},               \
                      {col, col_bytes}, at_rows, at_cols, {x, scale, scale_heads, y});         \
  }
EDGE_DOT(dot_packed, PACKED, false)
EDGE_DOT(dot_single, 1, false)
EDGE_DOT(tied_dot_packed, PACKED, true)
EDGE_DOT(tied_dot_single, 1, true)
