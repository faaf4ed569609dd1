// Attention over a node's edges, with nothing stored per edge.
//
// A team of 2^team_log threads takes one head of one row, or of one piece of a long row, and each
// thread sums N of its columns. If a head is wider than a team, several teams each compute its
// logits. A second launch joins a long row's pieces, in order.
//
// The backward goes over the edges twice, by destination and by source, so that each pass writes
// only its own rows. It must get the forward's logits bit for bit, since with large ones a rounding
// error would overflow the exponential.
#include "segments.cuh"

// How many edges a team takes at once.
constexpr int STEP = 2;

__device__ inline float exponential(float x) { return expf(x); }
__device__ inline double exponential(double x) { return exp(x); }
// A product that the compiler cannot fuse with a later subtraction.
__device__ inline Total product(Total a, Total b) { return multiply_add(a, b, Total(0)); }
__device__ inline float lowest(float) { return -3.402823466e38f; }
__device__ inline double lowest(double) { return -1.7976931348623157e308; }

// As `Attention` in _interface.py. A head's key has `depth` columns, and its value `width`.
struct Operands {
  const Total *query, *sources, *edge, *factors;
  Total scale;
  i64 heads, depth, width;

  __device__ i64 source_width() const { return heads * (depth + width); }
};

struct Team {
  int size, lane;
  i64 head, column;  // this thread's first
  i64 row, piece;    // the piece is -1 for a whole row
  i64 begin;
  int length;
  bool writes;  // threads with nothing to do must still take part in their warp's shuffles

  __device__ Team(const Pattern& p, i64 rows, const Operands& a, i64 team_log, int columns) {
    size = 1 << team_log, lane = threadIdx.x & (size - 1);
    const i64 span = size * columns, blocks = (a.width + span - 1) / span;
    const i64 task = thread_number() >> team_log, place = task / blocks / a.heads;
    head = task / blocks % a.heads, column = task % blocks * span + lane * columns;
    piece = place < p.piece_count ? place : -1;
    row = piece < 0 ? place - p.piece_count : p.row_of[piece];
    writes = row < rows && (piece >= 0 || !p.pieces_of(row));
    begin = length = 0;
    if (!writes) return;
    const i64 all = p.ptr[row + 1] - p.ptr[row], count = piece < 0 ? 1 : p.pieces_of(row);
    const i64 step = (all + count - 1) / count;
    const i64 skipped = piece < 0 ? 0 : (piece - p.pieces[row]) * step;
    begin = p.ptr[row] + skipped, length = smaller(step, all - skipped);
    writes = column < a.width;
  }

  __device__ Total sum(Total value) const {
    for (int gap = size / 2; gap; gap /= 2) value += __shfl_xor_sync(ALL_LANES, value, gap);
    return value;
  }

  // This thread's share of <a, b + extra>.
  template <int N>
  __device__ Total share(const Total* a, const Total* b, const Total* extra, i64 count) const {
    Total total = 0;
    for (int at = lane * N; at < count; at += size * N) {
      const Totals<N> x = load<N>(a + at), y = load<N>(b + at);
      const Totals<N> z = extra ? load<N>(extra + at) : filled<N>(0);
#pragma unroll
      for (int i = 0; i < N; i++) total = multiply_add(x.at[i], y.at[i] + z.at[i], total);
    }
    return total;
  }
};

// One head of the edge e = u -> v.
template <int N, bool ADDITIVE>
struct Edge {
  const Total *query, *key, *value, *extra;
  i64 target, place;  // the head's number among all destinations', and among all edges'
  Total factor, total;
  bool exists;

  __device__ void read(const Operands& a, const Team& team, i64 u, i64 v, i64 e) {
    target = v * a.heads + team.head, place = e * a.heads + team.head;
    query = a.query + target * a.depth;
    key = a.sources + u * a.source_width() + team.head * a.depth;
    value = a.sources + u * a.source_width() + a.heads * a.depth + team.head * a.width;
    extra = a.edge ? a.edge + place * a.depth : nullptr;
    factor = a.factors ? a.factors[place] : 1;
    total = ADDITIVE ? *key + *query + (extra ? *extra : 0)
                     : team.share<N>(query, key, extra, a.depth);
  }

  __device__ void finish_total(const Team& team) {
    if (!ADDITIVE) total = team.sum(exists ? total : 0);
  }
  __device__ Total slope(const Operands& a) const { return ADDITIVE && total > 0 ? 1 : a.scale; }
  __device__ Total logit(const Operands& a) const { return product(slope(a), total); }
  __device__ const Total* value_extra() const { return ADDITIVE ? nullptr : extra; }
};

// totals += weight * (row + extra), at a thread's columns.
template <int N>
__device__ void add(Totals<N>& totals, Total weight, const Total* row, const Total* extra, i64 at) {
  const Totals<N> x = load<N>(row + at), y = extra ? load<N>(extra + at) : filled<N>(0);
#pragma unroll
  for (int i = 0; i < N; i++) totals.at[i] = multiply_add(weight, x.at[i] + y.at[i], totals.at[i]);
}

// The peak contributes 1, so only a row whose logits are all -inf sums to less.
__device__ inline Total inverse(Total sum) { return sum < 1 ? 1 : 1 / sum; }

// A piece leaves its sums in the pattern's `partial`, and its peak and sum in `piece_stats`.
template <int N, bool ADDITIVE>
__device__ void attend(Total* out, Total* stats, Total* piece_stats, i64 rows, i64 team_log,
                       Pattern p, Operands a) {
  const Team team(p, rows, a, team_log, N);
  Totals<N> totals = filled<N>(0);
  Total peak = lowest(Total()), sum = 0;
  for (int k = 0; __ballot_sync(ALL_LANES, k < team.length); k += STEP) {
    Edge<N, ADDITIVE> edges[STEP];
#pragma unroll
    for (int j = 0; j < STEP; j++) {
      const i64 e = team.begin + k + j;
      if ((edges[j].exists = k + j < team.length)) edges[j].read(a, team, p.col[e], team.row, e);
    }
#pragma unroll
    for (auto& edge : edges) {
      edge.finish_total(team);
      if (!edge.exists || !team.writes) continue;
      const Total logit = edge.logit(a), higher = logit > peak ? logit : peak;
      const Total kept = exponential(peak - higher), weight = exponential(logit - higher);
      peak = higher, sum = multiply_add(sum, kept, weight);
#pragma unroll
      for (int i = 0; i < N; i++) totals.at[i] *= kept;
      add(totals, weight * edge.factor, edge.value, edge.value_extra(), team.column);
    }
  }
  if (!team.writes) return;
  const bool whole = team.piece < 0;
  const i64 place = (whole ? team.row : team.piece) * a.heads + team.head;
  if (whole) {
    sum = inverse(sum);
#pragma unroll
    for (int i = 0; i < N; i++) totals.at[i] *= sum;
  }
  store((whole ? out : p.partial) + place * a.width + team.column, totals);
  Total* found = (whole ? stats : piece_stats) + 2 * place;
  if (!team.column) found[0] = peak, found[1] = sum;
}

// A thread for each column of each piece. Those of a row's first piece join all of its pieces:
// by their peaks and sums if there are `stats`, and else by adding them.
extern "C" __global__ void join(Total* out, Total* stats, const Total* piece_stats, i64 rows,
                                i64 heads, i64 width, PATTERN_PARAMETERS(p)) {
  const Pattern p = PATTERN(p);
  const i64 column = thread_number() % width, head = thread_number() / width % heads;
  const i64 first = thread_number() / width / heads;
  if (first >= p.piece_count) return;
  const i64 row = p.row_of[first];
  if (row >= rows || p.pieces[row] != first) return;
  Total peak = lowest(Total()), sum = 0, total = 0;
  for (i64 piece = first; piece < p.pieces[row + 1]; piece++) {
    const i64 place = piece * heads + head;
    Total kept = 1, weight = 1;
    if (stats) {
      const Total its = piece_stats[2 * place], higher = its > peak ? its : peak;
      kept = exponential(peak - higher), weight = exponential(its - higher), peak = higher;
      sum = multiply_add(weight, piece_stats[2 * place + 1], product(sum, kept));
    }
    total = multiply_add(weight, p.partial[place * width + column], product(total, kept));
  }
  const i64 place = row * heads + head;
  out[place * width + column] = total * inverse(sum);
  if (stats && !column) stats[2 * place] = peak, stats[2 * place + 1] = inverse(sum);
}

struct Backward {
  Total *out, *for_edge;
  const Total *grad, *y, *stats;
  Total* means;  // <grad, y> per destination and head, which the pass by destination finds
  Index order;   // the edge of each entry, in the pass by source
};

template <int N, bool ADDITIVE, bool BY_SOURCE>
__device__ void attend_backward(Backward b, i64 rows, i64 team_log, Pattern p, Operands a) {
  const Team team(p, rows, a, team_log, N);
  Total mean = 0;
  if (!BY_SOURCE) {
    const i64 place = team.row * a.heads + team.head, at = place * a.width;
    mean = team.sum(team.length ? team.share<N>(b.grad + at, b.y + at, nullptr, a.width) : 0);
    if (team.length && !team.column && team.begin == p.ptr[team.row]) b.means[place] = mean;
  }
  Totals<N> for_key = filled<N>(0), for_value = filled<N>(0);
  for (int k = 0; __ballot_sync(ALL_LANES, k < team.length); k++) {
    Edge<N, ADDITIVE> edge;
    const Total* grad = nullptr;
    Total pull = 0;
    if ((edge.exists = k < team.length)) {
      const i64 entry = team.begin + k, far = p.col[entry];
      if (BY_SOURCE) edge.read(a, team, team.row, far, a.edge || a.factors ? b.order[entry] : 0);
      else edge.read(a, team, far, team.row, entry);
      grad = b.grad + edge.target * a.width;
      pull = team.share<N>(grad, edge.value, edge.value_extra(), a.width);
    }
    edge.finish_total(team);
    pull = team.sum(pull);
    if (!edge.exists || !team.writes) continue;
    if (BY_SOURCE) mean = b.means[edge.target];
    const Total* found = b.stats + 2 * edge.target;
    const Total weight = exponential(edge.logit(a) - found[0]) * found[1];
    const Total change = weight * (product(pull, edge.factor) - mean) * edge.slope(a);
    if (ADDITIVE) for_key.at[0] += change;
    else if (BY_SOURCE) add(for_key, change, edge.query, nullptr, team.column);
    else add(for_key, change, edge.key, edge.extra, team.column);
    if (BY_SOURCE) {
      add(for_value, weight * edge.factor, grad, nullptr, team.column);
    } else if (b.for_edge && ADDITIVE) {
      if (!team.column) b.for_edge[edge.place] = change;
    } else if (b.for_edge) {
      Totals<N> both = filled<N>(0);
      add(both, change, edge.query, nullptr, team.column);
      add(both, weight * edge.factor, grad, nullptr, team.column);
      store(b.for_edge + edge.place * a.width + team.column, both);
    }
  }
  if (!team.writes) return;
  const i64 width = BY_SOURCE ? a.source_width() : a.heads * a.depth;
  Total* out = team.piece < 0 ? b.out + team.row * width : p.partial + team.piece * width;
  if (!ADDITIVE) store(out + team.head * a.depth + team.column, for_key);
  else if (!team.column) out[team.head] = for_key.at[0];
  if (BY_SOURCE) store(out + a.heads * a.depth + team.head * a.width + team.column, for_value);
}

// `scale` holds the bits of a double.
#define COMMON_PARAMETERS                                                                        \
  i64 rows, i64 team_log, PATTERN_PARAMETERS(p), const Total *query, const Total *sources,       \
      const Total *edge, const Total *factors, i64 scale, i64 heads, i64 depth, i64 width
#define COMMON                                                                                   \
  rows, team_log, PATTERN(p),                                                                    \
      Operands { query, sources, edge, factors, Total(__longlong_as_double(scale)), heads, depth, width }

#define BACKWARD(name, N, ADDITIVE, BY_SOURCE)                                                   \
  extern "C" __global__ void name(Total* out, Total* for_edge, const Total* grad,                \
                                  const Total* y, const Total* stats, Total* means,              \
                                  const void* order, i64 order_bytes, COMMON_PARAMETERS) {       \
    attend_backward<N, ADDITIVE, BY_SOURCE>(                                                     \
        {out, for_edge, grad, y, stats, means, {order, order_bytes}}, COMMON);                   \
  }
#define ATTENTION(name, N, ADDITIVE)                                                             \
  extern "C" __global__ void forward_##name(Total* out, Total* stats, Total* piece_stats,        \
                                            COMMON_PARAMETERS) {                                 \
    attend<N, ADDITIVE>(out, stats, piece_stats, COMMON);                                        \
  }                                                                                              \
  BACKWARD(by_target_##name, N, ADDITIVE, false)                                                 \
  BACKWARD(by_source_##name, N, ADDITIVE, true)
ATTENTION(dot_packed, PACKED, false)
ATTENTION(dot_single, 1, false)
ATTENTION(additive_packed, PACKED, true)
ATTENTION(additive_single, 1, true)
