// All of a rank's experts in fp32, one after another. The products read and add to the tokens' own rows, so none is
// copied, and what lies between an expert's two matrices stays in the cache.

#include "pointwise.h"
#include "products.h"

namespace {

// An expert's run of the sorted assignments.
struct Run {
  Int expert, start, count;

  Matrix of(Tensor stack) const { return {stack.floats() + expert * stack.stride[0], stack.stride[1], 1}; }
  Matrix picked(Tensor table, Tensor row) const { return Matrix::of(table).picking(&row.index(start)); }
  Tensor own(Tensor sorted) const { return sorted.rows(start, count); }
  Tensor room(Tensor spare) const { return spare.rows(0, count); }

  Coming weights(Tensor stack, Int further = 0) const {
    const float* first = stack.floats() + (expert + further) * stack.stride[0];
    return {first, expert + further < stack.size[0] ? first + stack.stride[0] : first};
  }
};

Run run_of(Tensor ends, Int expert) {
  Int start = expert ? ends.index(expert - 1) : 0;
  return {expert, start, ends.index(expert) - start};
}

bool stack_forward(Tensor out, Tensor wide, Tensor inner, Tensor x, Tensor row, Tensor gate, Tensor ends, Tensor up,
                   Tensor down, Int kind, float limit) {
  if (!are_fp32(out, wide, inner, x, up, down) || !have_rows(out, x, up, down)) return false;
  Int hidden = x.width();
  for (Int expert = 0; expert < up.size[0]; expert++) {
    Run run = run_of(ends, expert);
    if (!run.count) continue;
    Tensor own_wide = wide.size[0] < row.size[0] ? run.room(wide) : run.own(wide);
    product(Matrix::of(own_wide), run.picked(x, row), run.of(up).transposed(), {run.count, wide.width(), hidden}, false,
            run.weights(down));
    activate(run.room(inner), own_wide, run.own(gate), kind, limit);
    product(run.picked(out, row), Matrix::of(inner), run.of(down).transposed(), {run.count, hidden, inner.width()},
            true, run.weights(up, 1));
  }
  return true;
}

bool stack_backward(Tensor d_x, Tensor d_gate, Tensor d_up, Tensor d_down, Tensor d_wide, Tensor inner, Tensor d_out,
                    Tensor wide, Tensor x, Tensor row, Tensor gate, Tensor ends, Tensor up, Tensor down, Int kind,
                    float limit, Int add) {
  if (!are_fp32(d_x, d_up, d_down, d_out, wide, x, up, down) || !have_rows(d_x, d_out, x, up, down)) return false;
  Int hidden = x.width(), width = wide.width(), narrow = inner.width();
  for (Int expert = 0; expert < up.size[0]; expert++) {
    Run run = run_of(ends, expert);
    for (Tensor grad : {d_up, d_down})
      if (!run.count && !add) std::fill_n(run.of(grad).data, grad.stride[0], 0.f);
    if (!run.count) continue;
    Matrix d_rows = run.picked(d_out, row);
    product(Matrix::of(inner), d_rows, run.of(down), {run.count, narrow, hidden}, false, run.weights(up));
    activate_backward(run.room(d_wide), run.own(d_gate), run.room(inner), run.own(wide), run.own(gate), kind, limit);
    product(run.of(d_down), d_rows.transposed(), Matrix::of(inner), {hidden, narrow, run.count}, add);
    product(run.picked(d_x, row), Matrix::of(d_wide), run.of(up), {run.count, hidden, width}, true,
            run.weights(down, 1));
    Coming next_wide{wide.floats() + (run.start + run.count) * width, nullptr};
    next_wide.end = expert + 1 < up.size[0] ? wide.floats() + ends.index(expert + 1) * width : next_wide.first;
    product(run.of(d_up), Matrix::of(d_wide).transposed(), run.picked(x, row), {width, hidden, run.count}, add,
            next_wide);
  }
  return true;
}

}  // namespace

EXPORT(stack_forward)
EXPORT(stack_backward)
