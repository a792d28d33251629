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

// Queries and keys that are worked on together. The keys come `skipped` after the first of those that are packed.
struct Block {
  Int query, queries, key, keys, skipped;
  bool causal;
  const Int* first;

  Int seen_by(Int i) const { return causal ? std::clamp<Int>(query + i + 1 - key, 0, keys) : keys; }

  // Gives no weight to the keys before the first that each query sees.
  void hide(Matrix scores) const {
    for (Int i = 0; i < queries; i++) std::fill_n(scores.at(i, 0), std::max<Int>(0, first[query + i] - key), -INFINITY);
  }
};

// Which keys the queries of one sequence see. `Tile` in tiles.py explains the window and the edges.
struct Mask {
  bool causal, hides;
  std::vector<Int> first;  // key of each query; it never falls

  Mask(Int batch, Int queries, Int keys, Tensor edges, bool causal, Int window)
      : causal(causal), hides(edges || window), first(queries) {
    for (Int query = 0, document = 0; hides && query < queries; query++) {
      while (edges && edges.index(document + 1) <= batch * queries + query) document++;
      Int opening = edges ? edges.index(document) - batch * queries : 0;
      first[query] = std::max(opening, window ? query + keys - queries - window + 1 : 0);
    }
  }

  // The blocks of queries that see any of these keys, with the keys cut down to those, in whole vectors and panels.
  template <class Work>
  void over_queries(Int key, Int keys, Work work) const {
    Int end = std::lower_bound(first.begin(), first.end(), key + keys) - first.begin();
    for (Int query = causal ? key : 0; query < end; query += QUERIES) {
      Int skipped = std::max<Int>(0, first[query] - key) / COLUMNS * COLUMNS;
      Block block{query, std::min(QUERIES, end - query), key + skipped, keys - skipped, skipped, causal, first.data()};
      block.keys = std::min(block.keys, pieces(block.seen_by(block.queries - 1), LANES) * LANES);
      work(block);
    }
  }
};

void clear(Matrix rows, Int count, Int width) {
  for (Int i = 0; i < count; i++) std::fill_n(rows.at(i, 0), width, 0.f);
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

bool attend(Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, Tensor edges, Int causal, Int window,
            float scale) {
  if (!are_fp32(lse) || !have_rows(out, q, k, v)) return false;
  Int heads = q.size[1], length = q.size[2], width = q.width(), group = heads / k.size[1];
  Int value_width = v.width();
  for_each(q.size[0] * heads, q.size[0] * heads * length * k.size[2], [=](Int map) {
    Int batch = map / heads, head = map % heads;
    Heads own_q(q, batch, head), own_out(out, batch, head);
    Heads own_k(k, batch, head / group), own_v(v, batch, head / group);
    Matrix queries = own_q[0], result = own_out[0], levels = head_of(lse, batch, head);
    Buffer keys = panels_for(width, KEYS), values = panels_for(KEYS, value_width), scores(QUERIES * PITCH);
    Mask mask(batch, length, k.size[2], edges, causal, window);
    if (mask.hides) clear(result, length, value_width);
    std::vector<float> tops(length, -INFINITY), totals(length);
    for (Int key = 0; key < k.size[2]; key += KEYS) {
      Int count = std::min(KEYS, k.size[2] - key);
      pack(own_k[0].from(key, 0).transposed(), width, count, keys + 0);
      pack(own_v[0].from(key, 0), count, value_width, values + 0);
      mask.over_queries(key, count, [&](Block b) {
        Matrix weights{scores + 0, PITCH, 1};
        Shape scoring{b.queries, b.keys, width}, mixing{b.queries, value_width, b.keys};
        multiply_packed(weights, queries.from(b.query, 0), keys + b.skipped * width, width, scoring, false);
        if (mask.hides) b.hide(weights);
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
          if (kept != 1) scale_row(result.at(query, 0), value_width, kept);
          tops[query] = top, totals[query] = totals[query] * kept + sum(total);
        }
        multiply_packed(result.from(b.query, 0), weights, values + b.skipped * COLUMNS, count, mixing, key > 0);
      });
    }
    for (Int query = 0; query < length; query++) {
      scale_row(result.at(query, 0), value_width, 1 / totals[query]);
      *levels.at(query, 0) = tops[query] + std::log(totals[query]);
    }
    own_out.store();
  });
  return true;
}

bool attend_backward(Tensor d_q, Tensor d_k, Tensor d_v, Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor out,
                     Tensor lse, Tensor edges, Int causal, Int window, float scale) {
  if (!are_fp32(lse) || !have_rows(d_q, d_k, d_v, d_out, q, k, v, out)) return false;
  Int heads = k.size[1], length = q.size[2], width = q.width(), group = q.size[1] / heads;
  Int value_width = v.width(), widest = std::max(width, value_width);
  for_each(q.size[0] * heads, q.size[0] * q.size[1] * length * k.size[2], [=](Int map) {
    Int batch = map / heads, head = map % heads;
    auto of_group = [=](Tensor t) { return Heads(t, batch, head * group, group); };
    Heads own_d_q = of_group(d_q), own_d_out = of_group(d_out), own_q = of_group(q), own_out = of_group(out);
    Heads own_k(k, batch, head), own_v(v, batch, head), own_d_k(d_k, batch, head), own_d_v(d_v, batch, head);
    Buffer keys_turned = panels_for(width, KEYS), values_turned = panels_for(value_width, KEYS),
           keys = panels_for(KEYS, width);
    Buffer right = panels_for(QUERIES, widest), scores(2 * QUERIES * PITCH), sums(KEYS * (width + value_width));
    Matrix weights{scores + 0, PITCH, 1}, d_scores = weights.from(QUERIES, 0);
    Matrix d_keys{sums + 0, width, 1}, d_values{sums + KEYS * width, value_width, 1};
    Mask mask(batch, length, k.size[2], edges, causal, window);
    for (Int member = 0; mask.hides && member < group; member++) clear(own_d_q[member], length, width);

    std::vector<float> alongs(group * length);  // each output times its gradient
    for (Int i = 0; i < group * length; i++) {
      Row a = row_of(own_out[i / length].at(i % length, 0)), b = row_of(own_d_out[i / length].at(i % length, 0));
      Vec total = {};
      along(value_width, [&](Int at, int n) ALWAYS { total += a.get(at, n) * b.get(at, n); });
      alongs[i] = sum(total);
    }
    for (Int key = 0; key < k.size[2]; key += KEYS) {
      Int count = std::min(KEYS, k.size[2] - key);
      pack(own_k[0].from(key, 0).transposed(), width, count, keys_turned + 0);
      pack(own_v[0].from(key, 0).transposed(), value_width, count, values_turned + 0);
      pack(own_k[0].from(key, 0), count, width, keys + 0);
      std::fill_n(sums + 0, KEYS * (width + value_width), 0.f);
      for (Int member = 0; member < group; member++) {
        mask.over_queries(key, count, [&](Block b) {
          Matrix queries = own_q[member].from(b.query, 0), d_results = own_d_out[member].from(b.query, 0);
          Matrix d_queries = own_d_q[member].from(b.query, 0), levels = head_of(lse, batch, head * group + member);
          Int rows = b.queries, columns = b.keys;
          float *key_panels = keys_turned + b.skipped * width, *value_panels = values_turned + b.skipped * value_width;
          multiply_packed(weights, queries, key_panels, width, {rows, columns, width}, false);
          multiply_packed(d_scores, d_results, value_panels, value_width, {rows, columns, value_width}, false);
          if (mask.hides) b.hide(weights);
          for (Int i = 0; i < b.queries; i++) {
            float *row = weights.at(i, 0), *d_row = d_scores.at(i, 0);
            float level = *levels.at(b.query + i, 0), common = alongs[member * length + b.query + i];
            rewrite(row, b.seen_by(i), b.keys,
                    [=](Int at, int n) ALWAYS { return only(exponential(read(row + at) * scale - level), n); });
            rewrite(d_row, b.seen_by(i), b.keys, [=](Int at, int n) ALWAYS {
              return only((read(d_row + at) - common) * read(row + at) * scale, n);
            });
          }
          multiply_packed(d_queries, d_scores, keys + b.skipped * COLUMNS, count, {rows, width, columns}, key > 0);
          Matrix d_some_keys = d_keys.from(b.skipped, 0), d_some_values = d_values.from(b.skipped, 0);
          pack(d_results, rows, value_width, right + 0);
          multiply_packed(d_some_values, weights.transposed(), right + 0, rows, {columns, value_width, rows}, true);
          pack(queries, rows, width, right + 0);
          multiply_packed(d_some_keys, d_scores.transposed(), right + 0, rows, {columns, width, rows}, true);
        });
      }
      for (Int i = 0; i < count; i++) {
        std::memcpy(own_d_k[0].at(key + i, 0), d_keys.at(i, 0), 4 * width);
        std::memcpy(own_d_v[0].at(key + i, 0), d_values.at(i, 0), 4 * value_width);
      }
    }
    own_d_q.store(), own_d_k.store(), own_d_v.store();
  });
  return true;
}

}  // namespace

EXPORT(attend)
EXPORT(attend_backward)
