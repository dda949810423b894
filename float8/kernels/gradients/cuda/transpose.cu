// Transposes a stack of byte matrices whose sizes are multiples of 16. Each thread turns a square of 16 x 16 in its
// registers. A warp's squares lie 8 down and 4 across, so it reads runs of 64 bytes and writes runs of 128.
//
// Given the rows' scales, it also copies them to `factors`, with zero for each row of zeros.
#include "tiles.cuh"

struct Arguments {
  const u8* source;
  const float* row_scale;  // or null
  u8* target;
  float* factors;
  i64 row_stride, matrix_stride;  // of the source
  int rows, columns;
  u32 nonzero_bits;  // of one code
};

constexpr int THREADS = 128, TILE_ROWS = 128, TILE_COLUMNS = 256;

// Turns the square of 4 x 4 bytes whose rows are these words.
inline void turn(u32& first, u32& second, u32& third, u32& fourth) {
  const u32 low_upper = pick_bytes<0x5140>(first, second), high_upper = pick_bytes<0x7362>(first, second);
  const u32 low_lower = pick_bytes<0x5140>(third, fourth), high_lower = pick_bytes<0x7362>(third, fourth);
  first = pick_bytes<0x5410>(low_upper, low_lower);
  second = pick_bytes<0x7632>(low_upper, low_lower);
  third = pick_bytes<0x5410>(high_upper, high_lower);
  fourth = pick_bytes<0x7632>(high_upper, high_lower);
}

// Nearly every row shows in its first bytes that it is not all zeros.
inline bool has_nonzero(const Arguments& a, const u8* row) {
  for (int column = 0; column < a.columns; column += 16) {
    const uint4 codes = *reinterpret_cast<const uint4*>(row + column);
    if ((codes.x | codes.y | codes.z | codes.w) & a.nonzero_bits * 0x01010101u) return true;
  }
  return false;
}

extern "C" __global__ void __launch_bounds__(THREADS) transpose(const Arguments a) {
  const Tile<TILE_ROWS, TILE_COLUMNS> tile(blockIdx.x, a.rows, a.columns);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int row = tile.row + lane / 4 * 16, column = tile.column + warp * 64 + lane % 4 * 16;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const u8* matrix = a.source + tile.matrix * a.matrix_stride;

  static_assert(THREADS == TILE_ROWS, "each thread finds one row's factor");
  if (const int own_row = tile.row + threadIdx.x; a.row_scale && tile.column == 0 && own_row < a.rows) {
    const i64 index = tile.matrix * a.rows + own_row;
    a.factors[index] = has_nonzero(a, matrix + own_row * a.row_stride) ? a.row_scale[index] : 0.f;
  }
  if (row >= a.rows || column >= a.columns) return;

  const u8* source = matrix + row * a.row_stride + column;
  u32 words[16][4];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const uint4 loaded = *reinterpret_cast<const uint4*>(source + i * a.row_stride);
    words[i][0] = loaded.x, words[i][1] = loaded.y, words[i][2] = loaded.z, words[i][3] = loaded.w;
  }

  u8* target = a.target + (tile.matrix * a.columns + column) * a.rows + row;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
#pragma unroll
    for (int i = 0; i < 16; i += 4) turn(words[i][word], words[i + 1][word], words[i + 2][word], words[i + 3][word]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 turned = {words[i][word], words[4 + i][word], words[8 + i][word], words[12 + i][word]};
      *reinterpret_cast<uint4*>(target + i64(4 * word + i) * a.rows) = turned;
    }
  }
}
