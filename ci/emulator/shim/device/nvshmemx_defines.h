#pragma once

extern "C" {
void nvshmemx_putmem_nbi_block(void* remote, const void* local, size_t bytes, int pe);
void nvshmemx_signal_op(uint64_t* cell, uint64_t value, int operation, int pe);
}
