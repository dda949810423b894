// Gives each block one tile of a stack of matrices.
#pragma once
#include "ptx.cuh"

template <int ROWS, int COLUMNS>
struct Tile {
  i64 matrix;
  int row, column;  // its first

  // Tiles are counted along a row, then down the matrix, then through the stack.
  Tile(u32 index, int rows, int columns) {
    const u32 across = (columns + COLUMNS - 1) / COLUMNS, down = (rows + ROWS - 1) / ROWS;
    matrix = index / across / down;
    row = index / across % down * ROWS;
    column = index % across * COLUMNS;
  }
};
