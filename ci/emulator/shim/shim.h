// Stand-ins for CUDA's built-ins, so that g++ builds the kernels unchanged. See runtime.cpp.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <utility>

#define __device__
#define __global__
#define __launch_bounds__(...)

struct Dim {
  unsigned x;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};

extern "C" {
extern Dim threadIdx, blockIdx, blockDim, gridDim;
// Waits for all lanes of the warp to reach `site`, and gives the word that each brought.
const uint64_t* shim_exchange(int site, uint64_t word);
const char* shim_run(void (*thread)(const long long*), const long long* args, long long grid,
                     long long block);
[[noreturn]] void shim_fault(const char* message);
long long nanoseconds();
void __nanosleep(unsigned);
}

template <class T>
T shim_shuffle(int site, unsigned mask, T value, int lane) {
  if (mask != 0xffffffffu || lane < 0 || lane > 31) shim_fault("a shuffle with a bad mask or lane");
  uint64_t word = 0;
  memcpy(&word, &value, sizeof value);
  memcpy(&value, shim_exchange(site, word) + lane, sizeof value);
  return value;
}

inline unsigned shim_ballot(int site, unsigned mask, bool vote) {
  if (mask != 0xffffffffu) shim_fault("a ballot of part of a warp");
  const uint64_t* votes = shim_exchange(site, vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; lane++) bits |= unsigned(votes[lane]) << lane;
  return bits;
}

#define __shfl_sync(mask, value, lane) shim_shuffle(__LINE__, mask, value, lane)
#define __shfl_xor_sync(mask, value, gap) __shfl_sync(mask, value, (threadIdx.x ^ (gap)) % 32)
#define __ballot_sync(mask, vote) shim_ballot(__LINE__, mask, vote)
#define __syncwarp() shim_exchange(__LINE__, 0)
#define __ldg(address) (*(address))
#define __stcs(address, value) (*(address) = (value))
#define __threadfence()
#define fmaf __builtin_fmaf
#define fma __builtin_fma
#define expf __builtin_expf
#define exp __builtin_exp

inline unsigned increment_after_writes(unsigned* counter, unsigned last) {
  return std::exchange(*counter, *counter >= last ? 0 : *counter + 1);
}

inline float __int_as_float(int bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

inline double __longlong_as_double(long long bits) {
  double value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <auto kernel>
struct Entry;

template <class... Parameters, void (*kernel)(Parameters...)>
struct Entry<kernel> {
  static_assert(((sizeof(Parameters) == 8) && ...), "CuPy passes each integer as 8 bytes");

  template <size_t... I>
  static void call(const long long* args, std::index_sequence<I...>) {
    kernel((Parameters)args[I]...);
  }
  static void thread(const long long* args) { call(args, std::index_sequence_for<Parameters...>()); }
  static const char* launch(const long long* args, long long count, long long grid, long long block) {
    if (count != sizeof...(Parameters)) return "the wrong number of arguments";
    return shim_run(thread, args, grid, block);
  }
};

#define EXPORT(kernel)                                                                         \
  extern "C" const char* launch_##kernel(const long long* args, long long count, long long grid, \
                                         long long block) {                                    \
    return Entry<kernel>::launch(args, count, grid, block);                                    \
  }
