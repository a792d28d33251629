"""Attention of one tile of queries over one tile of keys, with the log-sum-exp that lets tiles be merged.

Tensors are [batch, head, position, width], and there may be fewer key heads than query heads. `visible` is a boolean
mask that broadcasts to [batch, head, query, key], and `kept` multiplies the weights for dropout.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.kernels import private
from shardwise.kernels.device import abilities, is_emulated, like_cpu
from shardwise.kernels.fusion import fused

_HIDDEN = -1e30  # finite, so that a row that sees nothing here gets a log-sum-exp that merges as no weight at all


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """A whole sequence as one tile, under autograd."""
    if like_cpu(q):
        out: Tensor = _OneTile.apply(q, k, v, scale)
        return out
    if not (flash := has_flash(q, masked=False)):  # the next best kernel is linear too, but wants a key for each head
        k, v = _for_each_head(k, q), _for_each_head(v, q)
    if q.is_meta:  # where the public function would make the whole square of scores
        return private.fused_attention(q, k, v, scale, flash)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=k.shape != q.shape)


class _OneTile(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        out, lse = tile_forward(q, k, v, Mask(causal=True), scale)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        return *tile_backward(d_out, q, k, v, out, lse, Mask(causal=True), ctx.scale), None


def has_flash(q: Tensor, masked: bool) -> bool:
    return abilities(q.device).has_flash(q.shape[-1], q.element_size(), masked)


class Mask(NamedTuple):
    causal: bool
    visible: Tensor | None = None
    kept: Tensor | None = None


def tile_forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> list[Tensor]:
    causal, visible, kept = mask
    if _is_plain(q, mask):
        out, lse = _by_position(q), q.new_empty(q.shape[:-1], dtype=torch.float32)
        _attend(out, lse, q, k, v, causal, scale)
        return [out, lse]
    if kept is None and has_flash(q, visible is not None):
        return private.flash_forward(q, k, v, causal, _bias(visible), scale, like_cpu(q))
    scores = _scores(q, k, causal, visible, scale)
    weights = scores.softmax(-1) if kept is None else scores.softmax(-1).mul_(kept)
    return [weights.to(v.dtype) @ _for_each_head(v, q), scores.logsumexp(-1)]


def tile_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask, scale: float
) -> list[Tensor]:
    """This tile's part of the gradients of q, k and v, given `out` and `lse` over all tiles."""
    causal, visible, kept = mask
    if _is_plain(q, mask):
        d_q, d_k, d_v = map(_by_position, (q, k, v))
        _attend_backward(d_q, d_k, d_v, d_out, q, k, v, out, lse, causal, scale)
        return [d_q, d_k, d_v]
    if kept is None and has_flash(q, visible is not None):
        return private.flash_backward(d_out, q, k, v, out, lse, causal, _bias(visible), scale, like_cpu(q))
    weights = _scores(q, k, causal, visible, scale).sub_(lse[..., None]).exp_()
    d_weights = (d_out @ _for_each_head(v, q).mT).float()
    if kept is not None:
        d_weights *= kept
    d_scores = d_weights.sub_((d_out.float() * out).sum(-1, keepdim=True)).mul_(weights).mul_(scale).to(q.dtype)
    d_k, d_v = d_scores.mT @ q, (weights if kept is None else weights.mul_(kept)).to(q.dtype).mT @ d_out
    return [d_scores @ _for_each_head(k, q), *(grad.unflatten(1, (k.shape[1], -1)).sum(2) for grad in (d_k, d_v))]


def merge_tile(out: Tensor, lse: Tensor, tile_out: Tensor, tile_lse: Tensor) -> None:
    merged = torch.logaddexp(lse, tile_lse)
    out.mul_((lse - merged).exp_()[..., None]).addcmul_(tile_out, (tile_lse - merged).exp_()[..., None])
    lse.copy_(merged)


def _is_plain(q: Tensor, mask: Mask) -> bool:
    in_fp32 = q.dtype == torch.float32 or is_emulated(q)
    return like_cpu(q) and in_fp32 and mask.visible is None and mask.kept is None


def _by_position(x: Tensor) -> Tensor:
    """Room for such a tensor, with a position's heads side by side, as the projections want them."""
    return x.new_empty(x.transpose(1, 2).shape).transpose(1, 2)


# PyTorch's CPU kernel skips hidden keys only by blocks of 512, and is slow on narrow heads.
@fused("out", "lse", compiles=False)
def _attend(out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> None:
    for room, result in zip((out, lse), private.flash_forward(q, k, v, causal, None, scale), strict=True):
        room.copy_(result)


@fused("d_q", "d_k", "d_v", compiles=False)
def _attend_backward(
    d_q: Tensor,
    d_k: Tensor,
    d_v: Tensor,
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
) -> None:
    grads = private.flash_backward(d_out, q, k, v, out, lse, causal, None, scale)
    for room, grad in zip((d_q, d_k, d_v), grads, strict=True):
        room.copy_(grad)


def _bias(visible: Tensor | None) -> Tensor | None:
    return None if visible is None else torch.where(visible, 0.0, _HIDDEN)


def _for_each_head(kv: Tensor, q: Tensor) -> Tensor:
    return kv.repeat_interleave(q.shape[1] // kv.shape[1], dim=1)


def _scores(q: Tensor, k: Tensor, causal: bool, visible: Tensor | None, scale: float) -> Tensor:
    scores = (q.float() * scale) @ _for_each_head(k, q).float().mT
    if causal:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    return scores if visible is None else scores.masked_fill_(~visible, _HIDDEN)
