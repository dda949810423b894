// Stochastic rounding, bit for bit as in stochastic.py.
#include "formats.h"
#include "parallel.h"

struct Arguments {
  const void* x;
  u8* codes;
  const u64* seed;
  i64 count, first_index;
  DType dense, fp8;
};

// A batch may start within a counter's eight elements, so it draws a little more than it uses.
constexpr int COUNTERS = 128, BATCH = 8 * (COUNTERS - 4);
static_assert(BATCH % STEP == 0);

// Philox4x32-10. The compiler vectorizes this across counters.
static void draw(u32 (&words)[4 * COUNTERS], u64 first_counter, u64 seed) {
  u32 c0[COUNTERS], c1[COUNTERS], c2[COUNTERS] = {}, c3[COUNTERS] = {}, key0 = seed, key1 = seed >> 32;
  for (int i = 0; i < COUNTERS; ++i) c0[i] = first_counter + i, c1[i] = (first_counter + i) >> 32;
  for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9u, key1 += 0xBB67AE85u) {
    for (int i = 0; i < COUNTERS; ++i) {
      const u64 p0 = u64(c0[i]) * 0xD2511F53u, p1 = u64(c2[i]) * 0xCD9E8D57u;
      c0[i] = u32(p1 >> 32) ^ c1[i] ^ key0, c1[i] = p1, c2[i] = u32(p0 >> 32) ^ c3[i] ^ key1, c3[i] = p0;
    }
  }
  for (int i = 0; i < COUNTERS; ++i)
    words[4 * i] = c0[i], words[4 * i + 1] = c1[i], words[4 * i + 2] = c2[i], words[4 * i + 3] = c3[i];
}

template <class Fp8>
INLINE Ints round_with(Floats values, Ints random) {
  constexpr int DROPPED = 23 - Fp8::MANTISSA_BITS;
  constexpr float SMALLEST_NORMAL = power_of_two(1 - Fp8::BIAS);
  const Floats magnitude = (Floats)saturated_bits<Fp8>(values);
  const Ints lifted = magnitude < SMALLEST_NORMAL ? (Ints)(magnitude + SMALLEST_NORMAL) - (1 << 23) : (Ints)magnitude;
  const Ints noise = (2 * random + 1) << (DROPPED - 17);
  const Ints rounded = (lifted - ((127 - Fp8::BIAS) << 23) + noise) >> DROPPED;
  return values == values ? signed_codes<Fp8>(values, rounded) : Ints{} + Fp8::NAN_CODE;
}

template <class Dense, class Fp8>
static void round_batch(const Arguments& a, i64 start) {
  u32 words[4 * COUNTERS];
  const i64 index = a.first_index + start;
  draw(words, index / 8, *a.seed);
  const u8* halves = reinterpret_cast<const u8*>(words) + index % 8 * 2;
  const auto* x = static_cast<const typename Dense::Element*>(a.x) + start;
  u8* codes = a.codes + start;
  for_each_step(0, smaller<i64>(BATCH, a.count - start), [&](i64 i, int count) __attribute__((always_inline)) {
    const Values values = Dense::read(x + i, count);
    const Pair<Ints> random = widen(load<Shorts>(halves + 2 * i));
    const Shorts rounded = narrow(round_with<Fp8>(values.low, random.low), round_with<Fp8>(values.high, random.high));
    store(codes + i, narrow(rounded), count);
  });
}

KERNEL run(Pool* pool, const Arguments& a) {
  void (*convert)(const Arguments&, i64);
  with_dense(a.dense, [&](auto dense) {
    with_fp8(a.fp8, [&](auto fp8) { convert = round_batch<decltype(dense), decltype(fp8)>; });
  });
  return parallel(pool, count_blocks(a.count, BATCH), BATCH, [&](i64 begin, i64 end) {
    for (i64 batch = begin; batch < end; ++batch) convert(a, batch * BATCH);
  });
}
