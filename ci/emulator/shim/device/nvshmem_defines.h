#pragma once

enum { NVSHMEM_CMP_GE = 5, NVSHMEM_SIGNAL_SET = 9 };

extern "C" {
void* nvshmem_ptr(const void* address, int pe);
void nvshmem_quiet();
int nvshmem_uint64_test(uint64_t* cell, int comparison, uint64_t value);
}
