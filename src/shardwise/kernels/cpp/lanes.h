// Vectors as wide as this CPU's, in the notation that GCC and Clang share, and the maths that kernels need on them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#define ALWAYS __attribute__((always_inline))
#define INLINE inline ALWAYS
#define NEVER_INLINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

using Int = int64_t;
typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
using Places = std::make_integer_sequence<int, LANES>;

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Bits{__VA_ARGS__})
#endif

INLINE Vec all(float value) { return value - Vec{}; }

// In a register, with a value that the compiler no longer knows.
INLINE Vec held(Vec v) {
#ifdef __x86_64__
  asm("" : "+v"(v));
#endif
  return v;
}

template <class V = Vec>
INLINE V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

template <int... I>
INLINE Bits numbered(std::integer_sequence<int, I...>) {
  return Bits{I...};
}

// Each lane swaps with the one whose number differs in this bit.
template <int BIT, int... I>
INLINE Vec swapped(Vec v, std::integer_sequence<int, I...>) {
  return SHUFFLE(v, v, (I ^ BIT)...);
}

// The lower or upper halves of two vectors, taking turns.
template <int HALF, int... I>
INLINE Vec zipped(Vec a, Vec b, std::integer_sequence<int, I...>) {
  return SHUFFLE(a, b, (HALF * LANES / 2 + I / 2 + I % 2 * LANES)...);
}

template <int BIT = LANES / 2, class Join>
INLINE float folded(Vec v, Join join) {
  if constexpr (BIT) return folded<BIT / 2>(join(v, swapped<BIT>(v, Places{})), join);
  return v[0];
}

// Both keep a NaN in `v`: a step that meets one must be skipped.
INLINE Vec at_least(Vec v, Vec low) { return v < low ? low : v; }
INLINE Vec at_most(Vec v, Vec high) { return v > high ? high : v; }

INLINE Vec absolute(Vec v) { return Vec(Bits(v) & 0x7fffffff); }
INLINE Vec first_lanes(Vec v, int count, float rest = 0) { return numbered(Places{}) < count ? v : all(rest); }
INLINE float sum(Vec v) {
  return folded(v, [](Vec a, Vec b) { return a + b; });
}
INLINE float largest(Vec v) {
  return folded(v, [](Vec a, Vec b) { return at_least(a, b); });
}

// As 2^n · e^r, with |r| at most half of ln 2. It is 0 below e^-87.7, and stops growing at e^88.
// The polynomial has the least relative error there, 2e-9, and is summed in pairs so that few steps wait for another.
INLINE Vec exponential(Vec x) {
  constexpr float ROUNDER = 0x1.8p23f + 127, LN2_HIGH = 0x1.63p-1f, LN2_LOW = 0.6931471805599453 - LN2_HIGH;
  Vec inside = at_most(at_least(x, held(all(-88))), held(all(88)));  // GCC would compare and blend with constants
  Vec shifted = inside * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
  Vec r = inside - n * LN2_HIGH - n * LN2_LOW, square = r * r, power = Vec(Bits(shifted) << 23);
  Vec high = .00837416143f * r + .0416680024f + .00138436463f * square, low = .166664312f * r + .499999942f;
  return ((high * square + low) * square + r) * power + power;
}

INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exponential(-x)); }

// The normal distribution's share below x, within 1e-7: formula 26.2.17 of Abramowitz and Stegun.
INLINE Vec normal_below(Vec x, Vec density) {
  Vec t = 1.f / (1.f + .2316419f * absolute(x)), series = all(1.330274429f);
  for (float term : {-1.821255978f, 1.781477937f, -.356563782f, .319381530f}) series = series * t + term;
  Vec tail = series * t * density;
  return x < 0.f ? tail : 1.f - tail;
}

INLINE Bits widened(Halves h) { return __builtin_convertvector(h, Bits); }
INLINE Halves narrowed(Bits b) { return __builtin_convertvector(b, Halves); }
INLINE Vec from_bf16(Halves h) { return Vec(widened(h) << 16); }

INLINE Halves to_bf16(Vec v) {
  Bits b = Bits(v);
  return narrowed(v != v ? Bits{} + 0x7fc0 : (b + 0x7fff + (b >> 16 & 1)) >> 16);
}

// Compilers before GCC 12 have no type for fp16.
INLINE Vec from_fp16(Halves h) {
  Bits b = widened(h), size = b & 0x7fff, tiny = Bits(__builtin_convertvector(size, Vec) * 0x1p-24f);
  Bits usual = (size << 13) + (112 << 23);
  return Vec((size < 0x400 ? tiny : size < 0x7c00 ? usual : usual | 0x7f800000) | (b & 0x8000) << 16);
}

INLINE Halves to_fp16(Vec v) {
  Vec size = absolute(v);
  Bits b = Bits(size), tiny = Bits(size + .5f) - 0x3f000000, usual = (b - (112 << 23) + 0xfff + (b >> 13 & 1)) >> 13;
  Bits beyond = v != v ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  return narrowed((size < 0x1p-14f ? tiny : size < 65520.f ? usual : beyond) | (Bits(v) >> 16 & 0x8000));
}
