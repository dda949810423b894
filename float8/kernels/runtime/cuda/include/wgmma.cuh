// Thin wrappers around WGMMA: four warps multiply in the background, into sums that stay in their registers.
#pragma once
#include "ptx.cuh"

// Where an operand starts, as WGMMA counts: in 16 bytes.
inline u32 position_of(const void* rows) { return (shared_address(rows) & 0x3ffff) / 16; }

// WGMMA's descriptor of rows of 128 or 64 bytes, swizzled as TMA leaves them.
template <int ROW_BYTES = 128>
inline u64 describe_operand(u32 position) {
  constexpr u64 SWIZZLE = u64(ROW_BYTES == 128 ? 1 : 2) << 62, EIGHT_ROWS_APART = u64(8 * ROW_BYTES / 16) << 32;
  return SWIZZLE | EIGHT_ROWS_APART | position;
}

// What changes in a loop belongs in the offset, which then costs one instruction.
template <int ROW_BYTES = 128>
inline u64 describe_operand(const void* rows, u32 offset) {
  return describe_operand<ROW_BYTES>(position_of(rows) + offset);
}

inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until all but the latest PENDING commits have ended.
template <int PENDING>
inline void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// The compiler does not know that WGMMA reads and writes registers late. This keeps their other uses in their place.
template <int COUNT>
inline void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

template <int COUNT>
inline void pin(u32 (&words)[COUNT]) {
#pragma unroll
  for (u32& word : words) asm volatile("" : "+r"(word)::"memory");
}

template <int COUNT>
inline void pin(u64 (&operands)[COUNT]) {
#pragma unroll
  for (u64& operand : operands) asm volatile("" : "+l"(operand)::"memory");
}

// Inline PTX has to list each register of the sums, so there is a list for each number of columns.
#define NAMES_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define NAMES_32 NAMES_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define NAMES_48 NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define NAMES_64 NAMES_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define NAMES_72 NAMES_64 ", %35, %36, %37, %38"
#define NAMES_80 NAMES_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define NAMES_96 NAMES_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define NAMES_112 NAMES_96 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define NAMES_128 NAMES_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define NAMES_160 NAMES_128 ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82"
#define NAMES_192 NAMES_160 ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#define NAMES_224 NAMES_192 ", %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114"
#define NAMES_256 NAMES_224 ", %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130"
#define FOUR_SUMS(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define EIGHT_SUMS(i) FOUR_SUMS(i), FOUR_SUMS(i + 4)
#define SUMS_16 EIGHT_SUMS(0)
#define SUMS_32 SUMS_16, EIGHT_SUMS(8)
#define SUMS_48 SUMS_32, EIGHT_SUMS(16)
#define SUMS_64 SUMS_48, EIGHT_SUMS(24)
#define SUMS_72 SUMS_64, FOUR_SUMS(32)
#define SUMS_80 SUMS_64, EIGHT_SUMS(32)
#define SUMS_96 SUMS_80, EIGHT_SUMS(40)
#define SUMS_112 SUMS_96, EIGHT_SUMS(48)
#define SUMS_128 SUMS_112, EIGHT_SUMS(56)
#define SUMS_160 SUMS_128, EIGHT_SUMS(64), EIGHT_SUMS(72)
#define SUMS_192 SUMS_160, EIGHT_SUMS(80), EIGHT_SUMS(88)
#define SUMS_224 SUMS_192, EIGHT_SUMS(96), EIGHT_SUMS(104)
#define SUMS_256 SUMS_224, EIGHT_SUMS(112), EIGHT_SUMS(120)

// In fp8: sums [64, N] = left [64, 32] @ right [N, 32].T, plus the old sums if `keeps` is nonzero. All four are
// variables, and `left` and `right` are descriptors.
#define WGMMA_FP8(N, TYPES) WGMMA_FP8_EXPANDED(N, TYPES)
#define WGMMA_FP8_EXPANDED(N, TYPES)                                                                              \
  asm volatile("{ .reg .pred keeps;\nsetp.ne.b32 keeps, %2, 0;\n"                                                 \
               "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32." TYPES " {" NAMES_##N "}, %0, %1, keeps, 1, 1; }" \
               : "+l"(left), "+l"(right), "+r"(keeps), SUMS_##N)

// In 16 bits: sums [64, N] += left [64, 16] @ right [N, 16].T. The thread's eight values of the left operand are in
// `first` and `second`, laid out as sums of 16 columns are.
#define WGMMA_DENSE(N, TYPES) WGMMA_DENSE_EXPANDED(N, TYPES)
#define WGMMA_DENSE_EXPANDED(N, TYPES)                                                        \
  asm volatile("{ .reg .b32 a, b, c, d;\nmov.b64 {a, b}, %0;\nmov.b64 {c, d}, %1;\n"          \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPES " {" NAMES_##N "}, "   \
               "{a, b, c, d}, %2, 1, 1, 1, 0; }"                                              \
               : "+l"(first), "+l"(second), "+l"(right), SUMS_##N)

// In e4m3, with the thread's 16 values of the left operand in `first` and `second`. KEEPS is "0" or "1".
#define WGMMA_FP8_FROM_REGISTERS(N, KEEPS)                                                        \
  asm volatile("{ .reg .b32 a, b, c, d;\nmov.b64 {a, b}, %0;\nmov.b64 {c, d}, %1;\n"              \
               "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" NAMES_##N "}, "       \
               "{a, b, c, d}, %2, " KEEPS ", 1, 1; }"                                             \
               : "+l"(first), "+l"(second), "+l"(right), SUMS_##N)

// Like WGMMA_FP8 with 128 columns, but in int8 and with int32 sums.
#define FOUR_INTEGERS(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define SIXTEEN_INTEGERS(i) FOUR_INTEGERS(i), FOUR_INTEGERS(i + 4), FOUR_INTEGERS(i + 8), FOUR_INTEGERS(i + 12)
#define WGMMA_INT8_128                                                                                    \
  asm volatile("{ .reg .pred keeps;\nsetp.ne.b32 keeps, %2, 0;\n"                                         \
               "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" NAMES_128 "}, %0, %1, keeps; }"      \
               : "+l"(left), "+l"(right), "+r"(keeps), SIXTEEN_INTEGERS(0), SIXTEEN_INTEGERS(16),         \
                 SIXTEEN_INTEGERS(32), SIXTEEN_INTEGERS(48))
