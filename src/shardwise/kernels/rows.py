"""Picking rows by number, adding them back, and counting, with no wait for the GPU and in one fixed order.

N: rows of a table, A: picks, H: their width, E: experts.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.kernels.device import like_cpu
from shardwise.kernels.fusion import fused


class Runs(NamedTuple):
    """Picks sorted by the expert that they go to."""

    row_A: Tensor
    gate_A: Tensor
    ends_E: Tensor

    def spans(self) -> Iterator[tuple[int, slice]]:
        """Each expert that has any. This does wait for the GPU."""
        edges = pairwise([0, *self.ends_E.tolist()])
        return ((expert, slice(start, stop)) for expert, (start, stop) in enumerate(edges) if start < stop)


def count(index: Tensor, bins: int) -> Tensor:
    """`bincount` without its look at the data from the host."""
    flat = index.flatten()
    return flat.new_zeros(bins).scatter_add_(0, flat, torch.ones_like(flat))


def pick(table_NH: Tensor, row_A: Tensor) -> Tensor:
    """Outside autograd, and for rows that are known to exist."""
    out_AH = table_NH.new_empty(len(row_A), table_NH.shape[1])
    _pick_rows(out_AH, table_NH, row_A)
    return out_AH


@fused("out_AH")
def _pick_rows(out_AH: Tensor, table_NH: Tensor, row_A: Tensor) -> None:
    torch.index_select(table_NH, 0, row_A, out=out_AH)


@fused("table_NH")
def add_rows(table_NH: Tensor, row_A: Tensor, values_AH: Tensor) -> None:
    table_NH.index_add_(0, row_A, values_AH)


def sum_by_row(values_AH: Tensor, row_A: Tensor, rows: int) -> Tensor:
    """For each row, the sum of its values, added in one fixed order and rounded once."""
    if not len(row_A) or (like_cpu(values_AH) and values_AH.dtype == torch.float32):
        total_NH = values_AH.new_zeros(rows, values_AH.shape[1])
        if values_AH.requires_grad and torch.is_grad_enabled():
            return total_NH.index_add_(0, row_A, values_AH)
        add_rows(total_NH, row_A, values_AH)
        return total_NH
    lengths = count(row_A, rows)
    return F.embedding_bag(row_A.argsort(stable=True), values_AH, lengths.cumsum(0) - lengths, mode="sum")
