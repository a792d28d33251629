// Flash attention, computed in fp32. Tensors are [batch, head, position, width].
// A thread takes a block of keys at a time.

#include "products.h"

namespace {

constexpr Int QUERIES = 48, KEYS = 256, PITCH = KEYS + 16;  // a pitch of 1 KiB would crowd a few sets of the cache

Matrix head_of(Tensor t, Int batch, Int head) {
  return {t.floats() + batch * t.stride[0] + head * t.stride[1], t.stride[2], t.dims > 3 ? t.stride[3] : 1};
}

// Some heads of one sequence in fp32: where they lie, or else as a copy that `store` rounds back.
class Heads {
  Tensor t;
  Int batch, first, rows;
  Buffer wide;

  void copy(bool back) {
    for (Int i = 0; i < rows; i++) {
      Row own = t.at(batch * t.stride[0] + (first + i / t.size[2]) * t.stride[1] + i % t.size[2] * t.stride[2]);
      Row other = row_of(wide + i * t.width()), from = back ? other : own, to = back ? own : other;
      along(t.width(), [=](Int at, int n) ALWAYS { to.set(at, n, from.get(at, n)); });
    }
  }

 public:
  Heads(Tensor t, Int batch, Int first, Int count = 1)
      : t(t), batch(batch), first(first), rows(t.type == FP32 ? 0 : count * t.size[2]), wide(rows * t.width()) {
    copy(false);
  }

  Matrix operator[](Int i) {
    return rows ? Matrix{wide + i * t.size[2] * t.width(), t.width(), 1} : head_of(t, batch, first + i);
  }

  void store() { copy(true); }
};

Buffer panels_for(Int inner, Int columns) { return Buffer(inner * pieces(columns, COLUMNS) * COLUMNS); }

// Queries and keys that are worked on together.
struct Block {
  Int query, queries, key, keys;
  bool causal;

  Int seen_by(Int i) const { return causal ? std::clamp<Int>(query + i + 1 - key, 0, keys) : keys; }
};

// The blocks of queries that see any of these keys. `keys` is rounded up to whole vectors where there are so many.
template <class Work>
void over_queries(Int length, Int key, Int keys, bool causal, Work work) {
  for (Int query = causal ? key : 0; query < length; query += QUERIES) {
    Block block{query, std::min(QUERIES, length - query), key, keys, causal};
    block.keys = std::min(keys, pieces(block.seen_by(block.queries - 1), LANES) * LANES);
    work(block);
  }
}

// Replaces each vector of a row of scores by `change` of it, and what the query does not see by 0.
template <class Change>
INLINE void rewrite(float* scores, Int seen, Int keys, Change change) {
  Int at = 0;
  for (; at + LANES <= seen; at += LANES) write(scores + at, change(at, LANES));
  if (at < seen) write(scores + at, change(at, seen - at)), at += LANES;
  for (; at < keys; at += LANES) write(scores + at, Vec{});
}

INLINE Vec only(Vec v, int count, float rest = 0) { return count < LANES ? first_lanes(v, count, rest) : v; }

void scale_row(float* row, Int width, float factor) {
  along(width, [=](Int at, int n) ALWAYS { row_of(row).set(at, n, row_of(row).get(at, n) * factor); });
}

bool attend(Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, Int causal, float scale) {
  if (!are_fp32(lse) || !have_rows(out, q, k, v)) return false;
  Int heads = q.size[1], length = q.size[2], width = q.width(), group = heads / k.size[1];
  for_each(q.size[0] * heads, q.size[0] * heads * length * k.size[2], [=](Int map) {
    Int batch = map / heads, head = map % heads;
    Heads own_q(q, batch, head), own_out(out, batch, head);
    Heads own_k(k, batch, head / group), own_v(v, batch, head / group);
    Matrix queries = own_q[0], result = own_out[0], levels = head_of(lse, batch, head);
    Buffer keys = panels_for(width, KEYS), values = panels_for(KEYS, width), scores(QUERIES * PITCH);
    std::vector<float> tops(length, -INFINITY), totals(length);
    for (Int key = 0; key < k.size[2]; key += KEYS) {
      Int count = std::min(KEYS, k.size[2] - key);
      pack(own_k[0].from(key, 0).transposed(), width, count, keys + 0);
      pack(own_v[0].from(key, 0), count, width, values + 0);
      over_queries(length, key, count, causal, [&](Block b) {
        Matrix weights{scores + 0, PITCH, 1};
        multiply_packed(weights, queries.from(b.query, 0), keys + 0, width, {b.queries, b.keys, width}, false);
        float new_tops[QUERIES];
        for (Int i = 0; i < b.queries; i++) {
          Vec top = all(tops[b.query + i]);
          along(b.seen_by(i), [&](Int at, int n)
                                  ALWAYS { top = at_least(top, only(read(weights.at(i, at)) * scale, n, -INFINITY)); });
          new_tops[i] = largest(top);
        }
        for (Int i = 0, query = b.query; i < b.queries; i++, query++) {
          float *row = weights.at(i, 0), top = new_tops[i];
          Vec total = {};
          rewrite(row, b.seen_by(i), b.keys, [&](Int at, int n) ALWAYS {
            Vec weight = only(exponential(read(row + at) * scale - top), n);
            return total += weight, weight;
          });
          float kept = key ? std::exp(tops[query] - top) : 1;
          if (kept != 1) scale_row(result.at(query, 0), width, kept);
          tops[query] = top, totals[query] = totals[query] * kept + sum(total);
        }
        multiply_packed(result.from(b.query, 0), weights, values + 0, count, {b.queries, width, b.keys}, key > 0);
      });
    }
    for (Int query = 0; query < length; query++) {
      scale_row(result.at(query, 0), width, 1 / totals[query]);
      *levels.at(query, 0) = tops[query] + std::log(totals[query]);
    }
    own_out.store();
  });
  return true;
}

bool attend_backward(Tensor d_q, Tensor d_k, Tensor d_v, Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor out,
                     Tensor lse, Int causal, float scale) {
  if (!are_fp32(lse) || !have_rows(d_q, d_k, d_v, d_out, q, k, v, out)) return false;
  Int heads = k.size[1], length = q.size[2], width = q.width(), group = q.size[1] / heads;
  for_each(q.size[0] * heads, q.size[0] * q.size[1] * length * k.size[2], [=](Int map) {
    Int batch = map / heads, head = map % heads;
    auto of_group = [=](Tensor t) { return Heads(t, batch, head * group, group); };
    Heads own_d_q = of_group(d_q), own_d_out = of_group(d_out), own_q = of_group(q), own_out = of_group(out);
    Heads own_k(k, batch, head), own_v(v, batch, head), own_d_k(d_k, batch, head), own_d_v(d_v, batch, head);
    Buffer keys_turned = panels_for(width, KEYS), values_turned = panels_for(width, KEYS),
           keys = panels_for(KEYS, width);
    Buffer right = panels_for(QUERIES, width), scores(2 * QUERIES * PITCH), sums(2 * KEYS * width);
    Matrix weights{scores + 0, PITCH, 1}, d_scores = weights.from(QUERIES, 0);
    Matrix d_keys{sums + 0, width, 1}, d_values = d_keys.from(KEYS, 0);

    std::vector<float> alongs(group * length);  // each output times its gradient
    for (Int i = 0; i < group * length; i++) {
      Row a = row_of(own_out[i / length].at(i % length, 0)), b = row_of(own_d_out[i / length].at(i % length, 0));
      Vec total = {};
      along(width, [&](Int at, int n) ALWAYS { total += a.get(at, n) * b.get(at, n); });
      alongs[i] = sum(total);
    }
    for (Int key = 0; key < k.size[2]; key += KEYS) {
      Int count = std::min(KEYS, k.size[2] - key);
      pack(own_k[0].from(key, 0).transposed(), width, count, keys_turned + 0);
      pack(own_v[0].from(key, 0).transposed(), width, count, values_turned + 0);
      pack(own_k[0].from(key, 0), count, width, keys + 0);
      std::fill_n(sums + 0, 2 * KEYS * width, 0.f);
      for (Int member = 0; member < group; member++) {
        over_queries(length, key, count, causal, [&](Block b) {
          Matrix queries = own_q[member].from(b.query, 0), d_results = own_d_out[member].from(b.query, 0);
          Matrix d_queries = own_d_q[member].from(b.query, 0), levels = head_of(lse, batch, head * group + member);
          multiply_packed(weights, queries, keys_turned + 0, width, {b.queries, b.keys, width}, false);
          multiply_packed(d_scores, d_results, values_turned + 0, width, {b.queries, b.keys, width}, false);
          for (Int i = 0; i < b.queries; i++) {
            float *row = weights.at(i, 0), *d_row = d_scores.at(i, 0);
            float level = *levels.at(b.query + i, 0), common = alongs[member * length + b.query + i];
            rewrite(row, b.seen_by(i), b.keys,
                    [=](Int at, int n) ALWAYS { return only(exponential(read(row + at) * scale - level), n); });
            rewrite(d_row, b.seen_by(i), b.keys, [=](Int at, int n) ALWAYS {
              return only((read(d_row + at) - common) * read(row + at) * scale, n);
            });
          }
          multiply_packed(d_queries, d_scores, keys + 0, count, {b.queries, width, b.keys}, key > 0);
          pack(d_results, b.queries, width, right + 0);
          multiply_packed(d_values, weights.transposed(), right + 0, b.queries, {b.keys, width, b.queries}, true);
          pack(queries, b.queries, width, right + 0);
          multiply_packed(d_keys, d_scores.transposed(), right + 0, b.queries, {b.keys, width, b.queries}, true);
        });
      }
      for (Int i = 0; i < count; i++) {
        std::memcpy(own_d_k[0].at(key + i, 0), d_keys.at(i, 0), 4 * width);
        std::memcpy(own_d_v[0].at(key + i, 0), d_values.at(i, 0), 4 * width);
      }
    }
    own_d_q.store(), own_d_k.store(), own_d_v.store();
  });
  return true;
}

}  // namespace

EXPORT(attend)
EXPORT(attend_backward)
