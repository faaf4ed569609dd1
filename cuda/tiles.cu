// The two ends of a tile of edges: reading rows of nodes, and adding to them.
#include "segments.cuh"

// As `Lookup` in _interface.py: the first `own` slots are in `rows`, and the others in `ghosts`.
struct Lookup {
  Index slots;
  const Total* rows;
  i64 own;
  const Total* ghosts;

  __device__ const Total* row_of(i64 edge, i64 width) const {
    const i64 slot = slots[edge];
    return slot < own ? rows + slot * width : ghosts + (slot - own) * width;
  }
};

template <int N>
__device__ void read_pairs(Total* out, i64 count, i64 width, Lookup a, Lookup b, bool product) {
  const i64 element = thread_number() * N, edge = element / width, column = element - edge * width;
  if (edge >= count) return;
  Totals<N> x = load<N>(a.row_of(edge, width) + column);
  const Totals<N> y = load<N>(b.row_of(edge, width) + column);
#pragma unroll
  for (int i = 0; i < N; i++) x.at[i] = product ? x.at[i] * y.at[i] : x.at[i] + y.at[i];
  store(out + element, x);
}

// The pattern has a row for each node that the tile touches, and its entries are the edges.
struct EdgeTerm {
  Pattern pattern;
  const Total* rows;
  Lookup factors;
  unsigned width;

  template <int N>
  __device__ void add(Totals<N>& totals, i64, unsigned column, i64 begin, int length) const {
    struct Message {
      Totals<N> values, factors;
    };
    sweep(
        pattern.col, begin, length,
        [&](int, auto edge) {
          return Message{
              load<N>(row_at(rows + column, edge, width)),
              factors.slots.values ? load<N>(factors.row_of(edge, width) + column) : filled<N>(1)};
        },
        [&](const Message& message) {
#pragma unroll
          for (int i = 0; i < N; i++)
            totals.at[i] = Sum::add(totals.at[i], message.factors.at[i], message.values.at[i]);
        });
  }
};

template <int N>
__device__ void add_rows(Total* out, const i64* nodes, i64 count, EdgeTerm term) {
  const auto at = [&](i64 i, unsigned column) { return out + nodes[i] * term.width + column; };
  reduce_rows<Sum, N>(
      {0, count, term.width}, 0, term, NoTerm{},
      [&](i64 i, unsigned column) { return load<N>(at(i, column)); },
      [&](i64 i, unsigned column, Totals<N> sums) { store(at(i, column), sums); });
}

#define LOOKUP_PARAMETERS(p) \
  const void *p##_slots, i64 p##_bytes, const Total *p##_rows, i64 p##_own, const Total *p##_ghosts
#define LOOKUP(p) Lookup{{p##_slots, p##_bytes}, p##_rows, p##_own, p##_ghosts}

#define TILES(shape, N)                                                                        \
  extern "C" __global__ void read_##shape(Total* out, i64 count, i64 width,                    \
                                          LOOKUP_PARAMETERS(a), LOOKUP_PARAMETERS(b),          \
                                          i64 product) {                                       \
    read_pairs<N>(out, count, width, LOOKUP(a), LOOKUP(b), product);                           \
  }                                                                                            \
  extern "C" __global__ void __launch_bounds__(64, 8)                                          \
      add_##shape(Total* out, const i64* nodes, i64 count, i64 width, PATTERN_PARAMETERS(p),   \
                  const Total* rows, LOOKUP_PARAMETERS(f)) {                                   \
    add_rows<N>(out, nodes, count, {PATTERN(p), rows, LOOKUP(f), unsigned(width)});            \
  }
TILES(packed, PACKED)
TILES(single, 1)
