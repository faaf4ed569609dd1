// A kernel that waits for a peer's signal tells the peers so, or their late streams might never
// send it. heap.py answers. Kernels are linked so that their calls come here first.
#include <sys/socket.h>

#include <mutex>
#include <set>
#include <vector>

#include "shim.h"
// shim.h comes first, as it does for a kernel.
#include "device/nvshmem_defines.h"
#include "device/nvshmemx_defines.h"

namespace {

std::vector<int> bells;  // a socket to each peer
char* heap;
long long own_pe;
auto& mutex = *new std::mutex;
auto& signalled = *new std::set<std::pair<long long, long long>>;  // PEs, and cells in their heaps

}  // namespace

extern "C" {

void doorbell_join(char* base, long long pe, const int* sockets, long long count) {
  std::lock_guard lock(mutex);
  heap = base, own_pe = pe;
  bells.assign(sockets, sockets + count);
  signalled.clear();
}

long long doorbell_has_signalled(long long pe, long long offset) {
  std::lock_guard lock(mutex);
  return signalled.count({pe, offset});
}

// It rings again now and then, since a peer may not have queued its kernel yet.
int __wrap_nvshmem_uint64_test(uint64_t* cell, int comparison, uint64_t value) {
  static long long rung_at;
  if (nvshmem_uint64_test(cell, comparison, value)) return rung_at = 0, 1;
  if (nanoseconds() - rung_at > 1000000) {
    const long long wish[] = {own_pe, (char*)cell - heap, (long long)value};
    for (int bell : bells) send(bell, wish, sizeof wish, MSG_DONTWAIT | MSG_NOSIGNAL);
    rung_at = nanoseconds();
  }
  return 0;
}

void __wrap_nvshmemx_signal_op(uint64_t* cell, uint64_t value, int operation, int pe) {
  {
    std::lock_guard lock(mutex);
    signalled.insert({pe, (char*)cell - heap});
  }
  nvshmemx_signal_op(cell, value, operation, pe);
}

// The kernel of barrier_all_on_stream, which has no deadline. Its arguments are a symmetric counter
// per PE, their number, and the number of this barrier.
const char* launch_barrier(const long long* args, long long, long long, long long) {
  uint64_t* cells = (uint64_t*)args[0];
  nvshmem_quiet();
  for (int pe = 0; pe < args[1]; pe++)
    __wrap_nvshmemx_signal_op(cells + own_pe, args[2], NVSHMEM_SIGNAL_SET, pe);
  for (int pe = 0; pe < args[1]; pe++)
    while (!__wrap_nvshmem_uint64_test(cells + pe, NVSHMEM_CMP_GE, args[2])) __nanosleep(0);
  return nullptr;
}
}
