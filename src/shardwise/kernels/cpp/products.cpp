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

// Knowing how `k` grows, the compiler would keep a pointer for each row and step, and run out of registers.
INLINE Int unknown(Int k) {
  asm volatile("" : "+r"(k));
  return k;
}

// In place: left to itself, GCC moves the sums from register to register.
INLINE Vec add_product(Vec sum, Vec a, Vec b) {
#ifdef __FMA__
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = held(sum + a * b);
#endif
  return sum;
}

NEVER_INLINE void write_part(const Tile& t, const Vec* sums, int across) {
  for (int r = 0; r < t.rows; r++, sums += across) {
    Row c = row_of(t.c[r] + t.first);
    along(t.columns, [&](Int at, int n) ALWAYS { c.set(at, n, sums[at / LANES] + (t.add ? c.get(at, n) : Vec{})); });
  }
}

// One step along the inner size, which has come to `k` in the rows of A.
template <int V, int... I>
INLINE void advance(Vec* sums, const Tile& t, Int k, const float* b, std::integer_sequence<int, I...>) {
  Vec row[V];
  ((I < V ? void(row[I % V] = read(b + I * LANES)) : void()), ...);
  ((sums[I] = add_product(sums[I], all(t.a[I / V][k]), row[I % V])), ...);
}

// I numbers the sums, V to a row. Only if no loop or lambda touches them do they stay in registers throughout.
// STEP is that of the tile, if it is known: on a core that another thread shares, each instruction counts.
template <int V, Int STEP, int... I>
NEVER_INLINE void multiply_tile(const Tile& t, std::integer_sequence<int, I...> each) {
  Vec sums[] = {(void(I), Vec{})...};
  const float *b = t.b, *end = b + t.inner * COLUMNS, *much_later = t.much_later;
  Int k = 0, step = STEP ? STEP : t.step;
  ((I % V * LANES % LINE ? void() : __builtin_prefetch(t.c[I / V] + t.first + I % V * LANES, 1)), ...);
  auto next = [step](Int k) { return STEP ? k + STEP : unknown(k + step); };
  for (const float* last = end - 4 * COLUMNS; b <= last; b += 4 * COLUMNS, much_later += 4 * FETCHED) {
    __builtin_prefetch(t.later + k, 0, 2);
    __builtin_prefetch(much_later, 0, 2);
    advance<V>(sums, t, k, b, each);
    advance<V>(sums, t, k = next(k), b + COLUMNS, each);
    advance<V>(sums, t, k = next(k), b + 2 * COLUMNS, each);
    advance<V>(sums, t, k = next(k), b + 3 * COLUMNS, each);
    k = unknown(k + step);
  }
  for (; b < end; b += COLUMNS, k += step) advance<V>(sums, t, k, b, each);

  if (t.rows * t.columns < Int(sizeof...(I)) * LANES) {
    Vec copy[] = {sums[I]...};
    return write_part(t, copy, V);
  }
  float* places[] = {t.c[I / V] + t.first + I % V * LANES...};
  if (t.add) ((sums[I] += read(places[I])), ...);
  (write(places[I], sums[I]), ...);
}

template <int R, int V, Int STEP = 0>
void multiply_tile(const Tile& t) {
  multiply_tile<V, STEP>(t, std::make_integer_sequence<int, R * V>{});
}

template <int V>
void multiply_rows(const Tile& t) {
  if (t.rows <= 4) return t.rows > 2 ? multiply_tile<4, V>(t) : multiply_tile<2, V>(t);
  t.step == 1 ? multiply_tile<6, V, 1>(t) : t.step == PITCH ? multiply_tile<6, V, PITCH>(t) : multiply_tile<6, V>(t);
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
