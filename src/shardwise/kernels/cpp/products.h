// The fp32 matrix product, for the kernels that are built on it.
#pragma once

#include <vector>

#include "tensor.h"

constexpr int VECS = REGISTERS / 8, COLUMNS = VECS * LANES;  // of a tile of sums, which fills the registers

struct Matrix {
  float* data;
  Int down, across;
  const Int *rows = nullptr, *columns = nullptr;  // picks these of the rows or columns in memory

  static Matrix of(Tensor t) { return {t.floats(), t.stride[0], t.width() > 1 ? t.stride[1] : 1}; }
  float* at(Int i, Int j) const { return data + (rows ? rows[i] : i) * down + (columns ? columns[j] : j) * across; }
  Matrix picking(const Int* some) const { return {data, down, across, some}; }
  Matrix transposed() const { return {data, across, down, columns, rows}; }

  Matrix from(Int i, Int j) const {
    float* first = data + (rows ? 0 : i * down) + (columns ? 0 : j * across);
    return {first, down, across, rows ? rows + i : rows, columns ? columns + j : columns};
  }
};

struct Shape {
  Int rows, columns, inner;
};

// Floats that lie on the boundary of a vector.
class Buffer {
  std::vector<Vec> vectors;

 public:
  explicit Buffer(Int floats) : vectors(pieces(floats, LANES)) {}
  float* operator+(Int offset) { return reinterpret_cast<float*>(vectors.data()) + offset; }
};

// Memory that the next product will want, and that this one fetches while it is busy with sums.
struct Coming {
  const float *first = nullptr, *end = nullptr;
};

// Lays B out as panels of `inner × COLUMNS`, the last one filled up with zeros.
void pack(Matrix b, Int inner, Int columns, float* packed);

// On this thread, with panels that are `depth` deep, of which the first `shape.inner` rows count.
void multiply_packed(Matrix c, Matrix a, const float* panels, Int depth, Shape shape, bool add, Coming* = nullptr);

// On all threads. The rows of C are side by side in memory, and only a transposed A may have picked columns.
void product(Matrix c, Matrix a, Matrix b, Shape shape, bool add, Coming = {});
