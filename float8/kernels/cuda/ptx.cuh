// Integer names and thin wrappers around PTX. No CUDA header is included, since users need not have any.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 ALL_LANES = 0xffffffffu;

// From sm90 on, a kernel may start while the one before it still runs. It must not touch global memory until this
// returns. Loads marked read-only (__ldg, __restrict__) may be moved above it, so no kernel uses them.
inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Only a hint, and L2 is coherent, so this is safe before wait_for_previous_kernel(). Both arguments are multiples of 16.
inline void prefetch_to_l2(const void* address, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// 16 bytes that are read once, and so should not push anything out of L1.
inline uint4 load_streaming(const void* address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

// Each hex digit of the selector picks one of the eight bytes of (low, high); adding 8 picks that byte's sign instead.
template <u32 SELECTOR>
inline u32 pick_bytes(u32 low, u32 high = 0) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "n"(SELECTOR));
  return picked;
}

inline float max_keeping_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

inline float min_keeping_nan(float a, float b) {
  float smaller;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(smaller) : "f"(a), "f"(b));
  return smaller;
}

inline float not_a_number() { return __uint_as_float(0x7fffffffu); }

inline bool is_finite(float value) { return fabsf(value) < __uint_as_float(0x7f800000u); }

constexpr float power_of_two(int exponent) {
  float power = 1.f;
  for (; exponent > 0; --exponent) power *= 2.f;
  for (; exponent < 0; ++exponent) power *= .5f;
  return power;
}
