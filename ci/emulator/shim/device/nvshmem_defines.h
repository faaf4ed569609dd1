#pragma once

enum { NVSHMEM_CMP_GE = 5, NVSHMEM_SIGNAL_SET = 9 };

struct DeviceState {
  long* sync_counter;  // set when the teams are
};

extern "C" {
extern DeviceState nvshmemi_device_state_d;
void nvshmem_quiet();
int nvshmem_uint64_test(uint64_t* cell, int comparison, uint64_t value);
}
