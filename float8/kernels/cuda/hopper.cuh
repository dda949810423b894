// Thin wrappers around sm90's asynchronous PTX: barriers, clusters, the copy engine (TMA) and WGMMA.
#pragma once
#include "ptx.cuh"

// The same place in the shared memory of another block of the cluster.
inline u32 address_in_block(const void* pointer, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

inline void store_in_block(float4* target, u32 rank, float4 v) {
  asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address_in_block(target, rank)), "f"(v.x),
               "f"(v.y), "f"(v.z), "f"(v.w)
               : "memory");
}

inline void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// Of a block's first two warpgroups. A barrier chosen by a register would reserve all sixteen.
inline void sync_warpgroup(int warpgroup) {
  if (warpgroup == 0) asm volatile("bar.sync 1, 128;" ::: "memory");
  else asm volatile("bar.sync 2, 128;" ::: "memory");
}

template <int COUNT>
inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> inline void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A phase ends when all its arrivals, and all the bytes that they announced, have come.
struct Barrier {
  u64 state;

  void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  static void publish_inits() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

  void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  void arrive_in_block(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(this, rank)) : "memory");
  }
  void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  bool has_ended(u32 parity) {
    u32 ended;
    asm volatile("{ .reg .pred done;\nmbarrier.test_wait.parity.shared.b64 done, [%1], %2;\nselp.u32 %0, 1, 0, done; }"
                 : "=r"(ended)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return ended;
  }

  // Waiting for parity 1 of a new barrier returns at once.
  void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Describes a matrix and the box that each copy moves. Outside the matrix, loads give zeros and stores do nothing.
struct alignas(64) TensorMap {
  u8 opaque[128];

  void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  void load(void* target, int row, int column, Barrier& barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
            shared_address(target)),
        "l"(this), "r"(column), "r"(row), "r"(shared_address(&barrier))
        : "memory");
  }
  void load_to_both_blocks(void* target, int row, int column, Barrier& barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(target)),
        "l"(this), "r"(column), "r"(row), "r"(shared_address(&barrier)), "h"(u16(3))
        : "memory");
  }
  void store(const void* source, int row, int column) const {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
                 "cp.async.bulk.commit_group;"
                 ::"l"(this), "r"(column), "r"(row), "r"(shared_address(source))
                 : "memory");
  }
};

// Until all but this thread's latest PENDING stores have read their shared memory.
template <int PENDING>
inline void wait_for_box_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

inline void publish_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Four 8 x 8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix i / 8.
inline void store_matrices(void* row, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), "r"(a),
               "r"(b), "r"(c), "r"(d)
               : "memory");
}

// WGMMA's descriptor of rows of 128 bytes, swizzled as the copy engine leaves them. Adding 1 moves it by 16 bytes.
inline u64 describe_operand(const void* rows) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = u64(8 * 128 / 16) << 32;
  return SWIZZLE_128 | EIGHT_ROWS_APART | (shared_address(rows) & 0x3ffff) / 16;
}

inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
inline void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// The compiler does not know that WGMMA writes its sums late. This keeps their uses after the wait.
template <int COUNT>
inline void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// Inline PTX has to list each register of the sums, so these lists grow by 32 columns at a time.
#define NAMES_32 "%3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18"
#define NAMES_64 NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34"
#define NAMES_96 NAMES_64 ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50"
#define NAMES_128 NAMES_96 ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define NAMES_160 NAMES_128 ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82"
#define NAMES_192 NAMES_160 ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#define FOUR_SUMS(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN_SUMS(i) FOUR_SUMS(i), FOUR_SUMS(i + 4), FOUR_SUMS(i + 8), FOUR_SUMS(i + 12)
#define SUMS_32 SIXTEEN_SUMS(0)
#define SUMS_64 SUMS_32, SIXTEEN_SUMS(16)
#define SUMS_96 SUMS_64, SIXTEEN_SUMS(32)
#define SUMS_128 SUMS_96, SIXTEEN_SUMS(48)
#define SUMS_160 SUMS_128, SIXTEEN_SUMS(64)
#define SUMS_192 SUMS_160, SIXTEEN_SUMS(80)

// sums [64, N] = left [64, 32] @ right [N, 32].T, plus the old sums if `keeps` is nonzero. All four are variables.
#define WGMMA(N, TYPES) WGMMA_EXPANDED(N, TYPES)
#define WGMMA_EXPANDED(N, TYPES)                                                                            \
  asm volatile("{ .reg .pred keeps;\nsetp.ne.b32 keeps, %2, 0;\n"                                           \
               "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32." TYPES " {" NAMES_##N "}, %0, %1, keeps, 1, 1; }" \
               : "+l"(left), "+l"(right), "+r"(keeps), SUMS_##N)
