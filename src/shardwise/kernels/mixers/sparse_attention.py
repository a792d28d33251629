"""Attention to the tokens that an indexer has chosen, a block of queries at a time, in memory linear in the sequence.

A block scores all the keys before it and masks the rest, so the time still grows with the square. A selection holds how
far back each chosen token lies, or -1 where a query has fewer to choose from. The queries are the last of the keys.

Tensors are [sequence, position, head, width], except that the indexer's keys have no head, and its weights no width.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.config.abilities import SPARSE_BLOCK

_LEAST_WEIGHT = 1e-30  # its reciprocal still fits in fp32


def select(q: Tensor, k: Tensor, weights: Tensor, place_BQ: Tensor | None, top_k: int) -> Tensor:
    """Each query's top-k keys by the indexer's scores. Ties go to the earliest, so that no layout changes them."""
    selection = q.new_full((*q.shape[:2], min(top_k, k.shape[1])), -1, dtype=torch.int32)
    for rows, keys, back in _blocks(q, k):
        hidden = (back < 0) if place_BQ is None else (back < 0) | (back > place_BQ[:, rows, None])
        scores = _index_scores(q[:, rows], k[:, keys], weights[:, rows]).add_(0).masked_fill_(hidden, -torch.inf)
        best, chosen = (each[..., :top_k] for each in scores.sort(descending=True, stable=True))
        selection[:, rows, : best.shape[2]] = (back[:, :1] - chosen).masked_fill_(best == -torch.inf, -1)
    return selection


class SparseAttention(NamedTuple):
    selection: Tensor
    scale: float
    sum_over_ranks: Callable[[Tensor], Tensor] = lambda weights: weights  # over the ranks with the other heads

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *index: Tensor) -> tuple[Tensor, Tensor]:
        """`index` is the indexer's queries, keys and weights, and which tokens count. With it, also its summed loss."""
        results: tuple[Tensor, Tensor] = _InBlocks.apply(self, q, k, v, *index)
        return results

    def one_block(self, rows: slice, back: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        (q, k, v, *index), selection = tensors, self.selection[:, rows]
        chosen = torch.where(selection < 0, k.shape[1], back[:, :1] - selection)
        hidden = chosen.new_ones(*chosen.shape[:2], k.shape[1] + 1, dtype=torch.bool)
        hidden = hidden.scatter_(2, chosen, False)[..., :-1]
        by_kv_head = q.unflatten(2, (k.shape[2], q.shape[2] // max(1, k.shape[2])))
        scores = torch.einsum("bqghw,bkgw->bghqk", by_kv_head * self.scale, k)
        weights = scores.masked_fill(hidden[:, None, None], -torch.inf).softmax(-1)
        out = torch.einsum("bghqk,bkgw->bqghw", weights, v).flatten(2, 3)
        if not index:
            return out, out.new_zeros(())
        target = self.sum_over_ranks(weights.detach().sum((1, 2)))
        target = target.div_(target.sum(-1, keepdim=True)).clamp_(min=_LEAST_WEIGHT)
        guess = _index_scores(*index[:3]).masked_fill(hidden, -torch.inf).log_softmax(-1)
        # The KL divergence as a sum of terms that are never negative. The usual terms cancel, and leave rounding error.
        gap = (guess - target.log()).masked_fill(hidden, 0)
        return out, ((target * (gap.expm1() - gap)).sum(-1) * index[3]).sum()


def _index_scores(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
    heads, width = q.shape[2:]
    matches = (q.float().flatten(1, 2) @ k.float().mT).relu().unflatten(1, (-1, heads))
    return torch.matmul((weights.float() * (heads * width) ** -0.5)[:, :, None], matches)[:, :, 0]


def _blocks(q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Some queries, the keys up to the last of them, and how far back each key lies from each query."""
    earlier = k.shape[1] - q.shape[1]
    for start in range(0, q.shape[1], SPARSE_BLOCK):
        stop = min(start + SPARSE_BLOCK, q.shape[1])
        positions = torch.arange(earlier + stop, device=q.device)
        yield slice(start, stop), slice(earlier + stop), positions[earlier + start :, None] - positions


def _parts(rows: slice, keys: slice, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each[:, span] for each, span in zip(tensors, (rows, keys, keys, rows, keys, rows, rows), strict=False)]


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: SparseAttention, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = tensors[:3]
        out, loss = q.new_empty(*q.shape[:3], v.shape[3]), q.new_zeros((), dtype=torch.float32)
        for rows, keys, back in _blocks(q, k):
            out[:, rows], own = attention.one_block(rows, back, [each.float() for each in _parts(rows, keys, tensors)])
            loss += own
        ctx.save_for_backward(*tensors)
        ctx.attention = attention
        return out, loss

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        totals = [each.new_zeros(each.shape, dtype=torch.float32) for each in tensors[:6]]
        for rows, keys, back in _blocks(*tensors[:2]):
            leaves = [each.detach().float().requires_grad_() for each in _parts(rows, keys, tensors)]
            with torch.enable_grad():
                results = ctx.attention.one_block(rows, back, leaves)[: 1 + (len(tensors) > 3)]
            grads = torch.autograd.grad(results, leaves[:6], [d_out[:, rows].float(), d_loss][: len(results)])
            for total, grad in zip(_parts(rows, keys, totals), grads, strict=True):
                total += grad
            del results, grads, grad
        del ctx.attention
        return None, *(total.to(tensors[0].dtype) for total in totals), *[None] * (len(tensors) - len(totals))
