// A block of B is packed to stay in the L2 cache, and a few rows of A at a time pass over it.

#include "products.h"

#include <unistd.h>

namespace {

constexpr int ROWS = 6, LINE = 16;                        // of a tile; floats in a line of the cache
constexpr Int DEPTH = 256, STRIP = 16 * ROWS, PITCH = 8;  // of a block of B; rows of A packed at once, and their room
constexpr int FETCHED = LANES / 4;                        // floats of what is coming, in each step along the inner size
const Int BREADTH = sysconf(_SC_LEVEL2_CACHE_SIZE) >= 1 << 20 ? 512 : 256;

struct Tile {
  const float* a[ROWS];
  float* c[ROWS];
  Int step;                             // along a row of A
  const float *b, *later, *much_later;  // the last two are fetched meanwhile
  Int rows, first, columns, inner;
  bool add;
};

// In a register. With only 16 of them, GCC would sooner read a vector again for each row, and wait for its loads.
INLINE Vec held(Vec v) {
#ifdef __x86_64__
  asm("" : "+v"(v));
#endif
  return v;
}

template <int R, int V>
void multiply_tile(const Tile& t) {
  Vec sums[R][V] = {};
  const float *b = t.b, *end = b + t.inner * COLUMNS, *much_later = t.much_later;
  Int k = 0, step = t.step;
  auto advance = [&]() ALWAYS {
    Vec row[V];
    UNROLLED for (int v = 0; v < V; v++) row[v] = held(read(b + v * LANES));
    UNROLLED for (int r = 0; r < R; r++) {
      Vec factor = all(t.a[r][k]);
      UNROLLED for (int v = 0; v < V; v++) sums[r][v] = held(sums[r][v] + factor * row[v]);
    }
    k += step, b += COLUMNS;
    asm volatile("" : "+r"(k));  // or the compiler keeps a pointer for each row and step, and runs out of registers
  };
  auto advance_four = [&]() ALWAYS {
    __builtin_prefetch(t.later + k, 0, 2);
    __builtin_prefetch(much_later, 0, 2);
    much_later += 4 * FETCHED;
    advance(), advance(), advance(), advance();
  };
  for (int r = 0; r < R && b + 16 * COLUMNS <= end; r++) {
    for (int j = 0; j < V * LANES; j += LINE) __builtin_prefetch(t.c[r] + t.first + j, 1);
    for (const float* pause = b + 16 * COLUMNS; b < pause;) advance_four();
  }
  for (const float* last = end - 4 * COLUMNS; b <= last;) advance_four();
  while (b < end) advance();

  if (t.rows == R && t.columns == V * LANES) {
    Int first = t.first;
    bool add = t.add;
    UNROLLED for (int r = 0; r < R; r++) {
      float* c = t.c[r] + first;
      UNROLLED for (int v = 0; v < V; v++) write(c + v * LANES, add ? read(c + v * LANES) + sums[r][v] : sums[r][v]);
    }
    return;
  }
  Vec edge[R][V];
  UNROLLED for (int r = 0; r < R; r++) UNROLLED for (int v = 0; v < V; v++) edge[r][v] = sums[r][v];
  for (int r = 0; r < t.rows; r++) {
    Row c = row_of(t.c[r] + t.first);
    along(t.columns, [&](Int at, int n) { c.set(at, n, edge[r][at / LANES] + (t.add ? c.get(at, n) : Vec{})); });
  }
}

template <int V>
void multiply_rows(const Tile& t) {
  t.rows > 4 ? multiply_tile<6, V>(t) : t.rows > 2 ? multiply_tile<4, V>(t) : multiply_tile<2, V>(t);
}

INLINE void transpose_square(const float* from, Int pitch, float* to) {
  Vec rows[LANES], next[LANES];
  UNROLLED for (int i = 0; i < LANES; i++) rows[i] = read(from + i * pitch);
  UNROLLED for (int round = 1; round < LANES; round *= 2) {
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      next[2 * i] = zipped<0>(rows[i], rows[i + LANES / 2], Places{});
      next[2 * i + 1] = zipped<1>(rows[i], rows[i + LANES / 2], Places{});
    }
    UNROLLED for (int i = 0; i < LANES; i++) rows[i] = next[i];
  }
  UNROLLED for (int i = 0; i < LANES; i++) write(to + i * COLUMNS, rows[i]);
}

// Read in place, a transposed A would spend a line of the cache on each few numbers.
void pack_strip(Matrix a, Int rows, Int inner, float* packed) {
  for (Int k = 0; k < inner; k++) {
    const float *from = a.at(0, k), *later = a.at(0, std::min(k + 8, inner - 1));
    float* to = packed + k * PITCH;
    for (Int i = 0; i < rows; i += LINE) __builtin_prefetch(later + i);
    for (Int i = 0; i < rows; i += ROWS, to += (inner + 2) * PITCH) {
      if (i + PITCH <= rows)
        std::memcpy(to, from + i, 4 * PITCH);
      else if (i + ROWS <= rows)
        std::memcpy(to, from + i, 4 * ROWS);
      else
        for (Int r = 0; r < rows - i; r++) to[r] = from[i + r];
    }
  }
}

void multiply_alone(Matrix c, Matrix a, Matrix b, Shape shape, bool add, Coming coming) {
  static thread_local Buffer panels(DEPTH * BREADTH), strip((DEPTH + 2) * STRIP / ROWS * PITCH);
  auto [rows, columns, inner] = shape;
  coming.end = std::min(coming.end, coming.first + DEPTH * BREADTH);  // more would push the panels out of the cache
  Int deepest = pieces(pieces(inner, pieces(inner, DEPTH)), LANES) * LANES;  // even parts, so that none is shallow
  for (Int j = 0; j < columns; j += BREADTH) {
    for (Int k = 0; k < inner; k += deepest) {
      Int breadth = std::min(BREADTH, columns - j), depth = std::min(deepest, inner - k);
      pack(b.from(k, j), depth, breadth, panels + 0);
      Coming next = coming;
      if (bool deeper = k + depth < inner; deeper || j + breadth < columns) {
        Int row = deeper ? k + depth : 0, column = deeper ? j : j + breadth;
        next = {b.at(row, column), b.at(std::min(row + deepest, inner) - 1, std::min(column + BREADTH, columns) - 1)};
        if (b.rows || next.end - next.first > DEPTH * BREADTH) next = {};  // it does not lie in one piece
      }
      if (a.down != 1 || a.rows) {
        multiply_packed(c.from(0, j), a.from(0, k), panels + 0, depth, {rows, breadth, depth}, add || k, &next);
        continue;
      }
      for (Int i = 0; i < rows; i += ROWS) {
        if (i % STRIP == 0) pack_strip(a.from(i, k), std::min(STRIP, rows - i), depth, strip + 0);
        Matrix left{strip + i % STRIP / ROWS * (depth + 2) * PITCH, 1, PITCH};
        Shape part{std::min<Int>(ROWS, rows - i), breadth, depth};
        multiply_packed(c.from(i, j), left, panels + 0, depth, part, add || k, &next);
      }
    }
  }
}

bool multiply(Tensor total, Tensor a, Tensor b, Int add) {
  if (!are_fp32(total, a, b) || !total.has_rows() || !a.width()) return false;
  product(Matrix::of(total), Matrix::of(a), Matrix::of(b), {total.size[0], total.size[1], a.width()}, add);
  return true;
}

}  // namespace

EXPORT(multiply)

void pack(Matrix b, Int inner, Int columns, float* packed) {
  auto place = [=](Int k, Int j) { return packed + j / COLUMNS * COLUMNS * inner + k * COLUMNS + j % COLUMNS; };
  Int done_inner = 0, done_columns = columns / LANES * LANES;
  for (Int k = 0; k < inner && columns % COLUMNS; k++)
    for (Int j = done_columns; j < pieces(columns, COLUMNS) * COLUMNS; j += LANES) write(place(k, j), Vec{});
  if (b.across == 1) {
    for (; done_inner < inner; done_inner++) {
      const float *from = b.at(done_inner, 0), *later = b.at(std::min(done_inner + 4, inner - 1), 0);
      for (Int j = 0; j < done_columns; j += LANES) {
        __builtin_prefetch(later + j, 0, 2);
        write(place(done_inner, j), read(from + j));
      }
    }
  } else if (b.down == 1) {
    done_inner = inner / LANES * LANES;
    for (Int j = 0; j < done_columns; j += LANES) {
      for (Int k = 0; k < done_inner; k += LANES) {
        const float* from = b.at(k, j);
        for (int i = 0; i < LANES; i++) __builtin_prefetch(from + (LANES + i) * b.across, 0, 2);
        transpose_square(from, b.across, place(k, j));
      }
    }
  }
  for (Int k = done_columns < columns ? 0 : done_inner; k < inner; k++)
    for (Int j = k < done_inner ? done_columns : 0; j < columns; j++) *place(k, j) = *b.at(k, j);
}

void multiply_packed(Matrix c, Matrix a, const float* panels, Int depth, Shape shape, bool add, Coming* coming) {
  Tile t;
  t.step = a.across, t.inner = shape.inner, t.add = add;
  for (Int i = 0; i < shape.rows; i += ROWS) {
    auto row = [&](Int r) { return std::min(i + r, shape.rows - 1); };
    for (int r = 0; r < ROWS; r++) t.a[r] = a.at(row(r), 0), t.c[r] = c.at(row(r), 0);
    t.rows = std::min<Int>(ROWS, shape.rows - i);
    for (t.first = 0; t.first < shape.columns; t.first += COLUMNS) {
      t.b = panels + t.first * depth, t.columns = std::min<Int>(COLUMNS, shape.columns - t.first);
      t.later = a.at(row(ROWS + t.first / COLUMNS % ROWS), 0), t.much_later = t.b;
      if (coming && coming->first < coming->end) t.much_later = coming->first, coming->first += t.inner * FETCHED;
      t.columns > COLUMNS / 2 ? multiply_rows<VECS>(t) : multiply_rows<VECS / 2>(t);
    }
  }
}

void product(Matrix c, Matrix a, Matrix b, Shape shape, bool add, Coming coming) {
  // Each thread takes a rectangle of the result, as square as can be. No sum depends on how they are cut.
  Int rows = shape.rows, columns = shape.columns, size = rows * columns * shape.inner / 32;
  Int parts = size < WORTH_THREADS ? 1 : threads, down = 1;
  auto outline = [=](Int cuts) { return rows / cuts + columns * cuts / parts; };
  for (Int more = 2; more <= parts; more++)
    if (parts % more == 0 && outline(more) < outline(down)) down = more;
  Int across = parts / down;
  Int height = pieces(rows, down * ROWS) * ROWS, width = pieces(columns, across * COLUMNS) * COLUMNS;
  for_each(parts, size, [&](Int part) {
    Int i = part / across * height, j = part % across * width;
    Shape own{std::min(height, rows - i), std::min(width, columns - j), shape.inner};
    if (own.rows > 0 && own.columns > 0)
      multiply_alone(c.from(i, j), a.from(i, 0), b.from(0, j), own, add, parts > 1 ? Coming{} : coming);
  });
}
