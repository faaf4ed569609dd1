// out[i] = cat([rows, more])[slots[i]], or zeros for -1. `out` may be a mapped peer's inbox.
#include "common.cuh"

// A team of 2^team_log threads, at most a warp, copies BATCH rows of `words` words.
template <class Word>
__device__ void gather(Word* out, i64 count, i64 words, i64 team_log, Index slots,
                       const Word* rows, i64 own, const Word* more) {
  const i64 first = (thread_number() >> team_log) * BATCH, team = 1ll << team_log;
  if (first >= count) return;
  const Word* sources[BATCH];
#pragma unroll
  for (int j = 0; j < BATCH; j++) {
    const i64 slot = first + j < count ? slots[first + j] : -1;
    sources[j] = slot < 0 ? nullptr : slot < own ? rows + slot * words : more + (slot - own) * words;
  }
  for (i64 at = threadIdx.x & (team - 1); at < words; at += team) {
    Word values[BATCH];
#pragma unroll
    for (int j = 0; j < BATCH; j++) values[j] = sources[j] ? __ldg(sources[j] + at) : Word{};
    // Streaming stores, so that the output doesn't push popular source rows out of the cache.
#pragma unroll
    for (int j = 0; j < BATCH; j++)
      if (first + j < count) __stcs(out + (first + j) * words + at, values[j]);
  }
}

#define GATHER(BYTES, Word)                                                                   \
  extern "C" __global__ void gather_##BYTES(Word* out, i64 count, i64 words, i64 team_log,    \
                                            const void* slots, i64 slot_bytes,                \
                                            const Word* rows, i64 own, const Word* more) {    \
    gather(out, count, words, team_log, {slots, slot_bytes}, rows, own, more);                \
  }
FOR_EACH_WORD(GATHER)
