"""`Mesh`: all the groups of one rank, made and warmed at start-up in the same order everywhere."""

from datetime import timedelta
from typing import get_args

import torch
import torch.distributed as dist

from shardwise.comm.group import Group
from shardwise.comm.phantom import Phantom, roles
from shardwise.config.layout import GroupName, Layout

Partition = tuple[tuple[int, ...], ...]
TIMEOUT = timedelta(days=1)  # NCCL's ten minutes would end a slow load. Heartbeats find a rank that really hangs.


class Mesh:
    def __init__(self, layout: Layout, kv_heads: int, tied: tuple[int, ...], device: torch.device) -> None:
        """`tied` names the pipeline ranks that hold a copy of the embedding."""
        self.device = device
        self._made: dict[Partition, Group] = {}
        if roles:
            self.rank = roles[-1].rank
            own = {name: layout.members(name, self.rank, kv_heads) for name in get_args(GroupName)}
            self._groups = {name: self._phantom(ranks) for name, ranks in own.items()}
            self.tied = self._phantom(tuple(own["pp"][rank] for rank in tied))
        else:
            self.rank = dist.get_rank() if layout.ranks > 1 else 0
            partitions = {name: _partition(layout, name, kv_heads) for name in get_args(GroupName)}
            self._groups = {name: self._group(partition) for name, partition in partitions.items()}
            self.tied = self._group(tuple(tuple(pipeline[rank] for rank in tied) for pipeline in partitions["pp"]))
        self.coordinates = layout.coordinates(self.rank)

    def __getitem__(self, name: GroupName) -> Group:
        return self._groups[name]

    def _phantom(self, ranks: tuple[int, ...]) -> Group:
        if len(ranks) == 1 or self.rank not in ranks:
            return Group((self.rank,), 0)
        return Phantom(ranks, ranks.index(self.rank), None, roles[-1].by_messages, bytes=roles[-1].bytes)

    def _group(self, partition: Partition) -> Group:
        """Names for the same ranks share one communicator, since each costs memory on a GPU."""
        if partition not in self._made:
            own = next((ranks for ranks in partition if self.rank in ranks), (self.rank,))
            handle = None
            if len(partition[0]) > 1:
                handle, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in partition], TIMEOUT)
            self._made[partition] = Group(own, own.index(self.rank), handle).connected(self.device)
        return self._made[partition]


def _partition(layout: Layout, name: GroupName, kv_heads: int) -> Partition:
    axes = layout.axes(name, kv_heads)
    firsts = (rank for rank in range(layout.ranks) if all(rank // stride % size == 0 for size, stride in axes))
    return tuple(layout.members(name, first, kv_heads) for first in firsts)
