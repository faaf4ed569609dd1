#pragma once

struct __nv_bfloat16 {
  unsigned short bits;

  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float value) {  // to nearest, ties to even
    unsigned word;
    memcpy(&word, &value, sizeof word);
    bits = value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const { return __int_as_float(unsigned(bits) << 16); }
};
