"""Matrix products, plain and grouped, at a usable speed in every precision."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.kernels import native
from shardwise.kernels.device import abilities, is_ampere_or_later, is_emulated
from shardwise.kernels.fusion import fused

_OWN_SIDE = 32  # with fewer rows or columns, packing the operands costs more than our own product gains


@cache
def mkl_is_slow() -> bool:
    """On AMD's CPUs, MKL leaves AVX-512 unused and is slow at wide results. No timing decides, so that runs repeat."""
    return "AuthenticAMD" in native.processor() and "avx2" in native.processor()


@fused("total")
def _multiply(total: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
    total.addmm_(a, b, beta=add)


def _into(total: Tensor, a: Tensor, b: Tensor, add: bool) -> Tensor:
    if mkl_is_slow() and a.is_cpu and a.dtype == torch.float32 and min(total.shape) >= _OWN_SIDE:
        _multiply(total, a, b, add)
        return total
    return total.addmm_(a, b) if add else torch.mm(a, b, out=total)


def product(a: Tensor, b: Tensor, ends: Tensor | None = None) -> Tensor:
    """`a @ b` in `a`'s type. With `ends`, the rows of `a` lie in groups that end there, each with its own `b`."""
    if ends is not None:
        return F.grouped_mm(a, b, offs=ends)
    if is_emulated(a):
        return product(a.float(), b.float()).to(a.dtype)
    return _into(a.new_empty(len(a), b.shape[1]), a, b.to(a.dtype), add=False)


def add_product(total: Tensor, a: Tensor, b: Tensor, overwrite: bool = False, ends: Tensor | None = None) -> None:
    """Adds `a @ b` to `total` in place, in `total`'s type; with `overwrite`, `total` is not read."""
    if ends is not None:
        accumulate(total, product(a, b, ends), ends, not overwrite)
    elif total.dtype == a.dtype == b.dtype and not is_emulated(a):
        _into(total, a, b, not overwrite)
    elif total.dtype == torch.float32 and is_emulated(a):
        _into(total, a.float(), b.float(), not overwrite)
    elif total.dtype == torch.float32 and a.dtype == b.dtype and is_ampere_or_later(a.device):
        torch.addmm(total, a, b, out_dtype=torch.float32, beta=int(not overwrite), out=total)
    else:
        (total.copy_ if overwrite else total.add_)(product(a, b))


@fused("total", job="accumulate")
def accumulate(total: Tensor, products: Tensor, ends: Tensor, add: bool) -> None:
    """A grouped product need not write the result of a group that has no rows."""
    busy = ends > F.pad(ends[:-1], (1, 0))
    (total.add_ if add else total.copy_)(torch.where(busy[:, None, None], products, 0))


def groups_well(x: Tensor, stack: Tensor) -> bool:
    """Whether all experts can run as one grouped product. On a CPU, one at a time keeps the rows in cache."""
    return x.dtype == torch.bfloat16 and abilities(x.device).groups(*stack.shape)
