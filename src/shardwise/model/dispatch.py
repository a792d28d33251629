"""`Route`: where one micro-batch's tokens go in one MoE layer, and the all-to-alls that take them there and back.

A token travels once to each rank that holds any part of any of its experts, however many those are. The ranks' results
are added up at home, which also sums the slices of an expert under expert tensor parallelism. `spread` and `collect`
are linear and each other's transpose, so each is the other's backward pass.

T: tokens, K: choices of a token, R: ranks of the expert group, S: rows sent.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.comm.group import Group, Pending, all_of
from shardwise.kernels.experts import Assignments
from shardwise.kernels.rows import count, pick, sum_by_row


class _Plan(NamedTuple):
    token_S: Tensor
    sent: list[int]
    received: list[int]
    assignments: int
    chosen: Pending[Tensor]  # by the rows that arrive


class Route:
    def __init__(self, chosen_TK: Tensor, kept_TK: Tensor | None, experts: int, held: range, group: Group) -> None:
        """`held` are this rank's experts. Neighbouring ranks of the group hold slices of the same ones."""
        self.chosen_TK, self.kept_TK = chosen_TK, kept_TK
        # A dropped choice goes to an expert past the last, which no rank holds.
        self._served_TK = chosen_TK if kept_TK is None else torch.where(kept_TK, chosen_TK, experts)
        self._owners, self._held, self._group = experts // len(held), held, group

    def spread(self, tensors: Sequence[Tensor]) -> Pending[list[Tensor]]:
        """From a row for each token here to a row for each token that has an expert here."""
        token_S, sent, received, *_ = self._plan
        return all_of([self._group.all_to_all(pick(each, token_S), sent, received) for each in tensors])

    def collect(self, tensors: Sequence[Tensor]) -> Pending[list[Tensor]]:
        token_S, sent, received, *_ = self._plan

        def add_up(rows: Tensor) -> Tensor:
            return sum_by_row(rows, token_S, len(self.chosen_TK))

        return all_of([self._group.all_to_all(each, received, sent).then(add_up) for each in tensors])

    @cached_property
    def assignments(self) -> Assignments:
        """The work for this rank's experts."""
        if self._group.size == 1:
            total = self.chosen_TK.numel() if self.kept_TK is None else int(self.kept_TK.sum())
            return Assignments(self._served_TK, total)
        places = self._plan.chosen.wait().long() - self._held.start
        here = (places >= 0) & (places < len(self._held))
        return Assignments(torch.where(here, places, len(self._held)), self._plan.assignments)

    @cached_property
    def _plan(self) -> _Plan:
        tokens, slices, one_each = len(self.chosen_TK), self._group.size // self._owners, [1] * self._group.size
        owner_TK = self._served_TK // len(self._held)
        wanted = owner_TK.new_zeros(self._owners + 1, tokens, dtype=torch.bool).scatter_(0, owner_TK.T, True)
        wanted_RT, load_R = (each[:-1].repeat_interleave(slices, 0) for each in (wanted, count(owner_TK, len(wanted))))
        outgoing = torch.stack([wanted_RT.sum(1), load_R], dim=1)
        incoming = self._group.all_to_all(outgoing, one_each, one_each).wait()
        sent, _, received, assignments = torch.cat([outgoing, incoming], dim=1).T.tolist()  # the one wait for the GPU
        token_S = torch.nonzero_static(wanted_RT, size=sum(sent))[:, 1].clone()
        chosen = self._group.all_to_all(self._served_TK.index_select(0, token_S).int(), sent, received)
        return _Plan(token_S, sent, received, sum(assignments), chosen)
