// Copying rows by index, whatever their type. An index of -1 gives a row of zeros.
#include "common.cuh"

// A team of 2^team_log threads, at most a warp, copies BATCH rows of `words` words at a time.
template <class Word, class Source, class Target>
__device__ void copy_rows(i64 count, i64 words, i64 team_log, Source source_of, Target target_of) {
  const i64 team = 1ll << team_log, stride = (thread_count() >> team_log) * BATCH;
  for (i64 first = (thread_number() >> team_log) * BATCH; first < count; first += stride) {
    const Word* sources[BATCH];
    Word* targets[BATCH];
#pragma unroll
    for (int j = 0; j < BATCH; j++) sources[j] = source_of(smaller(first + j, count - 1));
#pragma unroll
    for (int j = 0; j < BATCH; j++) targets[j] = target_of(smaller(first + j, count - 1));
#pragma unroll 1
    for (i64 at = threadIdx.x & (team - 1); at < words; at += team) {
      Word values[BATCH];
#pragma unroll
      for (int j = 0; j < BATCH; j++) values[j] = sources[j] ? __ldg(sources[j] + at) : Word{};
      // Streaming stores, so that the output doesn't push popular source rows out of the cache.
#pragma unroll
      for (int j = 0; j < BATCH; j++)
        if (first + j < count) __stcs(targets[j] + at, values[j]);
    }
  }
}

template <class Word>
__device__ Word* row_in(Runs runs, i64 row, i64 words) {
  const Run run = runs.holding(row);
  return (Word*)run.address + (row - run.first) * words;
}

// out[i] = cat([rows, more])[slots[i]], where `rows` has `own` rows.
template <class Word>
__device__ void gather(i64 count, i64 words, i64 team_log, Index slots, Word* out, const Word* rows,
                       i64 own, const Word* more) {
  const auto source_of = [&](i64 i) {
    const i64 slot = slots[i];
    return slot < 0 ? nullptr : slot < own ? rows + slot * words : more + (slot - own) * words;
  };
  copy_rows<Word>(count, words, team_log, source_of, [&](i64 i) { return out + i * words; });
}

// out[i] = rows[slots[i]], where `out` is the inboxes of all peers.
template <class Word>
__device__ void send(i64 count, i64 words, i64 team_log, Index slots, Runs out, i64 shift,
                     const Word* rows) {
  copy_rows<Word>(
      count, words, team_log, [&](i64 i) { return rows + slots[rotated(i, shift, count)] * words; },
      [&](i64 i) { return row_in<Word>(out, rotated(i, shift, count), words); });
}

// out[i] = rows[slots[i]], where `rows` is the rows of all ranks.
template <class Word>
__device__ void fetch(i64 count, i64 words, i64 team_log, Index slots, Word* out, Runs rows) {
  const auto source_of = [&](i64 i) {
    const i64 slot = slots[i];
    return slot < 0 ? nullptr : row_in<const Word>(rows, slot, words);
  };
  copy_rows<Word>(count, words, team_log, source_of, [&](i64 i) { return out + i * words; });
}

// The bounds allow 64 registers. Left alone, the compiler saves some by loading row after row.
#define KERNEL(name, ...)                                                           \
  extern "C" __global__ void __launch_bounds__(256, 4)                              \
      name(i64 count, i64 words, i64 team_log, const void* slots, i64 slot_bytes, __VA_ARGS__)

#define COPIES(BYTES, Word)                                                           \
  KERNEL(gather_##BYTES, Word* out, const Word* rows, i64 own, const Word* more) {    \
    gather(count, words, team_log, {slots, slot_bytes}, out, rows, own, more);        \
  }                                                                                   \
  KERNEL(send_##BYTES, const Run* runs, i64 run_count, i64 shift, const u64* failed,  \
         const Word* rows) {                                                          \
    if (is_halted(failed)) return;                                                    \
    send(count, words, team_log, {slots, slot_bytes}, {runs, run_count}, shift, rows);\
  }                                                                                   \
  KERNEL(fetch_##BYTES, Word* out, const Run* runs, i64 run_count) {                  \
    fetch(count, words, team_log, {slots, slot_bytes}, out, {runs, run_count});       \
  }
COPIES(16, uint4)
COPIES(8, uint2)
COPIES(4, unsigned)
COPIES(2, unsigned short)
COPIES(1, unsigned char)
