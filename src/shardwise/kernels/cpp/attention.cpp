// Flash attention in fp32. Tensors are [batch, head, position, width], and a thread takes a block of keys at a time.

#include "products.h"

namespace {

constexpr Int QUERIES = 48, KEYS = 256, PITCH = KEYS + 16;  // a pitch of 1 KiB would crowd a few sets of the cache

Matrix head_of(Tensor t, Int batch, Int head) {
  return {t.floats() + batch * t.stride[0] + head * t.stride[1], t.stride[2], t.dims > 3 ? t.stride[3] : 1};
}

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
  if (!are_fp32(out, q, k, v) || !have_rows(out, q, k, v)) return false;
  Int heads = q.size[1], length = q.size[2], width = q.width(), group = heads / k.size[1];
  for_each(q.size[0] * heads, q.size[0] * heads * length * k.size[2], [=](Int map) {
    Int batch = map / heads, head = map % heads;
    Matrix queries = head_of(q, batch, head), result = head_of(out, batch, head), levels = head_of(lse, batch, head);
    Buffer keys = panels_for(width, KEYS), values = panels_for(KEYS, width), scores(QUERIES * PITCH);
    std::vector<float> tops(length, -INFINITY), totals(length);
    for (Int key = 0; key < k.size[2]; key += KEYS) {
      Int count = std::min(KEYS, k.size[2] - key);
      pack(head_of(k, batch, head / group).from(key, 0).transposed(), width, count, keys + 0);
      pack(head_of(v, batch, head / group).from(key, 0), count, width, values + 0);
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
  });
  return true;
}

bool attend_backward(Tensor d_q, Tensor d_k, Tensor d_v, Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor out,
                     Tensor lse, Int causal, float scale) {
  if (!are_fp32(d_out, q, k, v, out) || !have_rows(d_q, d_k, d_v, d_out, q, k, v, out)) return false;
  Int heads = k.size[1], length = q.size[2], width = q.width(), group = q.size[1] / heads;
  for_each(q.size[0] * heads, q.size[0] * q.size[1] * length * k.size[2], [=](Int map) {
    Int batch = map / heads, head = map % heads;
    Buffer keys_turned = panels_for(width, KEYS), values_turned = panels_for(width, KEYS),
           keys = panels_for(KEYS, width);
    Buffer right = panels_for(QUERIES, width), scores(2 * QUERIES * PITCH), sums(2 * KEYS * width);
    Matrix weights{scores + 0, PITCH, 1}, d_scores = weights.from(QUERIES, 0);
    Matrix d_keys{sums + 0, width, 1}, d_values = d_keys.from(KEYS, 0);

    std::vector<float> alongs(group * length);  // each output times its gradient
    for (Int i = 0; i < group * length; i++) {
      auto row = [=](Tensor t) { return row_of(head_of(t, batch, head * group + i / length).at(i % length, 0)); };
      Vec total = {};
      along(width, [&, a = row(out), b = row(d_out)](Int at, int n) ALWAYS { total += a.get(at, n) * b.get(at, n); });
      alongs[i] = sum(total);
    }
    for (Int key = 0; key < k.size[2]; key += KEYS) {
      Int count = std::min(KEYS, k.size[2] - key);
      pack(head_of(k, batch, head).from(key, 0).transposed(), width, count, keys_turned + 0);
      pack(head_of(v, batch, head).from(key, 0).transposed(), width, count, values_turned + 0);
      pack(head_of(k, batch, head).from(key, 0), count, width, keys + 0);
      std::fill_n(sums + 0, 2 * KEYS * width, 0.f);
      for (Int member = 0; member < group; member++) {
        over_queries(length, key, count, causal, [&](Block b) {
          auto own = [=](Tensor t) { return head_of(t, batch, head * group + member).from(b.query, 0); };
          multiply_packed(weights, own(q), keys_turned + 0, width, {b.queries, b.keys, width}, false);
          multiply_packed(d_scores, own(d_out), values_turned + 0, width, {b.queries, b.keys, width}, false);
          for (Int i = 0; i < b.queries; i++) {
            float *row = weights.at(i, 0), *d_row = d_scores.at(i, 0);
            float level = *own(lse).at(i, 0), common = alongs[member * length + b.query + i];
            rewrite(row, b.seen_by(i), b.keys,
                    [=](Int at, int n) ALWAYS { return only(exponential(read(row + at) * scale - level), n); });
            rewrite(d_row, b.seen_by(i), b.keys, [=](Int at, int n) ALWAYS {
              return only((read(d_row + at) - common) * read(row + at) * scale, n);
            });
          }
          multiply_packed(own(d_q), d_scores, keys + 0, count, {b.queries, width, b.keys}, key > 0);
          pack(own(d_out), b.queries, width, right + 0);
          multiply_packed(d_values, weights.transposed(), right + 0, b.queries, {b.keys, width, b.queries}, true);
          pack(own(q), b.queries, width, right + 0);
          multiply_packed(d_keys, d_scores.transposed(), right + 0, b.queries, {b.keys, width, b.queries}, true);
        });
      }
      for (Int i = 0; i < count; i++) {
        std::memcpy(head_of(d_k, batch, head).at(key + i, 0), d_keys.at(i, 0), 4 * width);
        std::memcpy(head_of(d_v, batch, head).at(key + i, 0), d_values.at(i, 0), 4 * width);
      }
    }
  });
  return true;
}

}  // namespace

EXPORT(attend)
EXPORT(attend_backward)
