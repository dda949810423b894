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

inline void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// Only a hint, and L2 is coherent, so this is safe before wait_for_previous_kernel().
inline void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The same value, from a shuffle that hides its origin. The compiler then keeps it in a register, and does not work it
// out again in every turn of a loop.
template <class Value>
inline Value kept(Value value) {
  return Value(__shfl_xor_sync(ALL_LANES, u64(value), 0));
}

// This lane's value, and those of the lanes before it.
inline u32 sum_up_to_lane(u32 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, value, distance);
    if (threadIdx.x % 32 >= distance) value += earlier;
  }
  return value;
}

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

inline uint4 load_shared(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

inline uint2 load_shared_pair(u32 address) {
  uint2 v;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address) : "memory");
  return v;
}

// These two copy from global to shared memory in the background. If the source does not exist, they write zeros.
inline void copy_word(u32 target, const void* source, bool exists = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source), "r"(exists ? 4 : 0)
               : "memory");
}

inline void copy_sixteen_bytes_if(bool is_wanted, u32 target, const void* source, bool exists) {
  asm volatile("{ .reg .pred wanted, missing;\nsetp.ne.u32 wanted, %3, 0;\nsetp.eq.u32 missing, %2, 0;\n"
               "@wanted cp.async.cg.shared.global.L2::128B [%0], [%1], 16, missing; }" ::"r"(target),
               "l"(source), "r"(u32(exists)), "r"(u32(is_wanted))
               : "memory");
}

// The same for data that is read once, which L2 then drops before any other.
inline void stream_sixteen_bytes_if(bool is_wanted, u32 target, u32 offset, const void* source, bool exists) {
#if __CUDA_ARCH__ == 900
  // With a policy, ptxas emits an illegal instruction if it can move a warp-uniform term out of the target's address.
  // Nothing moves out of a minimum.
  asm volatile("{ .reg .pred wanted, missing;\nsetp.ne.u32 wanted, %3, 0;\nsetp.eq.u32 missing, %2, 0;\n"
               ".reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy;\n"
               "@wanted cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, missing, policy; }" ::"r"(
                   min(target, 1u << 24) + offset),
               "l"(source), "r"(u32(exists)), "r"(u32(is_wanted))
               : "memory");
#else
  copy_sixteen_bytes_if(is_wanted, target + offset, source, exists);
#endif
}

inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until all but this thread's latest PENDING commits have arrived.
template <int PENDING>
inline void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Each hex digit of the selector picks one of the eight bytes of (low, high); adding 8 picks that byte's sign instead.
template <u32 SELECTOR>
inline u32 pick_bytes(u32 low, u32 high = 0) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "n"(SELECTOR));
  return picked;
}

inline u64 wide_product(u32 a, u32 b) {
  u64 product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}

inline float max_keeping_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

// Of each LANES neighbouring lanes, all get the result.
template <int LANES>
inline float max_over_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2)
    value = max_keeping_nan(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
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
