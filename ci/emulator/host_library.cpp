// NVSHMEM's host library for those who call it through ctypes. nvshmem.py fills in the table.
#include <stddef.h>

extern "C" {

long long (*host_calls[4])(long long);

void* nvshmem_malloc(size_t size) { return (void*)host_calls[0](size); }
void nvshmem_free(void* address) { host_calls[1]((long long)address); }
void nvshmemx_barrier_all_on_stream(void* stream) { host_calls[2]((long long)stream); }
void nvshmemx_hostlib_finalize() { host_calls[3](0); }
}
