// Thin wrappers around sm90's asynchronous PTX: barriers, clusters and TMA.
#pragma once
#include "ptx.cuh"

// The same place in the shared memory of another block of the cluster.
inline u32 address_in_block(const void* pointer, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// True in one lane of a warp. Unlike a test of the lane's number, it tells the compiler that no other lane follows.
inline bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred won;\nelect.sync _|won, 0xffffffff;\nselp.u32 %0, 1, 0, won; }" : "=r"(elected));
  return elected;
}

inline void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// Of a block's first three warpgroups. A barrier chosen by a register would reserve all sixteen.
inline void sync_warpgroup(int warpgroup) {
  if (warpgroup == 0) asm volatile("bar.sync 1, 128;" ::: "memory");
  else if (warpgroup == 1) asm volatile("bar.sync 2, 128;" ::: "memory");
  else asm volatile("bar.sync 3, 128;" ::: "memory");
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
  // Once all that this thread has asked of `copy_word` is there.
  void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // The phase then also waits for those copies, though `init` has counted no arrival for them.
  void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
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

// Writes to the same place in another block of the cluster, whose barrier counts the bytes.
inline void send_to_block(u32 rank, float4* target, Barrier& barrier, float4 v) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                   address_in_block(target, rank)),
               "r"(address_in_block(&barrier, rank)), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
               : "memory");
}

// Both addresses and the size are multiples of 16.
inline void load_bytes(void* target, const void* source, u32 bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(target)),
               "l"(source), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

// Describes a matrix and the box that each copy moves. Outside the matrix, loads give zeros and stores do nothing.
struct alignas(64) TensorMap {
  u8 opaque[128];

  void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // Only a hint, like `prefetch_to_l2`.
  void prefetch_box(int row, int column) const {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(this), "r"(column), "r"(row));
  }

  void load(void* target, int row, int column, Barrier& barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
            shared_address(target)),
        "l"(this), "r"(column), "r"(row), "r"(shared_address(&barrier))
        : "memory");
  }
  // L2 drops this data before any other. Data that several blocks read must have no policy: even evict_normal is slow.
  void load_once(void* target, int row, int column, Barrier& barrier) const {
    asm volatile(
        "{ .reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy;\n"
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {%2, %3}], [%4], policy; }" ::"r"(shared_address(target)),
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
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 ::"l"(this), "r"(column), "r"(row), "r"(shared_address(source))
                 : "memory");
  }
};

inline void commit_tma_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until all but this thread's latest PENDING commits have read their shared memory.
template <int PENDING>
inline void wait_for_tma_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

inline void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Four 8 x 8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix i / 8.
inline void store_matrices(void* row, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), "r"(a),
               "r"(b), "r"(c), "r"(d)
               : "memory");
}

inline void store_transposed_matrices(void* row, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

inline uint4 load_transposed_matrices(const void* row) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(shared_address(row))
               : "memory");
  return v;
}
