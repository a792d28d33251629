"""Messages through shared memory, and the sockets that remain where it cannot be had."""

import os
import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from rig import check_matches_reference, on_ranks, tiny

from shardwise.comm import mailbox
from shardwise.comm.group import Group


def world(rank, size):
    return Group(tuple(range(size)), rank.index).connected(rank.device)


def test_random_traffic_waited_for_in_any_order_equals_gloos():
    def traffic(rank):
        shared, dice = world(rank, 3), random.Random(0)
        plain, own_dice, pending = replace(shared, mailbox=None), random.Random(rank.index), []
        for turn in range(60):
            sizes = [[dice.choice([0, 1, 7, 300, 5000]) for _ in range(3)] for _ in range(3)]
            sent, received = sizes[rank.index], [each[rank.index] for each in sizes]
            rows = torch.randn(sum(sent), 3, generator=torch.Generator().manual_seed(3 * turn + rank.index))
            pending.append((shared.all_to_all(rows, sent, received), plain.all_to_all(rows, sent, received).wait()))
            own_dice.shuffle(pending)
            while pending and (turn == 59 or own_dice.random() < 0.4):
                ours, theirs = pending.pop()
                assert ours.wait().equal(theirs)
        return shared.mailbox is not None

    assert on_ranks(3, traffic) == [True] * 3


def test_slots_are_used_again():
    def reach(rank):
        group = world(rank, 2)
        for _ in range(200):
            group.pass_on([torch.ones(1000)]).wait()
        return max(end for _, end in group.mailbox._slots)

    assert max(on_ranks(2, reach)) < 3 * 4200


def test_a_rank_that_has_gone_is_noticed():
    def leave(rank):
        group = world(rank, 2)
        if rank.index == 0:
            with pytest.raises(dist.DistError, match="rank 1 has closed its connection"):
                group.exchange([], [(torch.empty(3), 1)]).wait()

    on_ranks(2, leave)


@pytest.mark.parametrize("obstacle", ["another machine", "no shared memory", "another user's files"])
def test_if_one_rank_cannot_share_memory_all_use_sockets(obstacle):
    def refuse(*arguments):
        raise PermissionError

    def gather(rank):
        if rank.index == 1 and obstacle == "another machine":
            mailbox._machine = lambda: 7
        elif rank.index == 1:
            setattr(*((os, "memfd_create") if obstacle == "no shared memory" else (mailbox, "_Box")), refuse)
        group = world(rank, 3)
        return group.mailbox, group.all_gather(torch.tensor([rank.index])).wait().tolist()

    assert on_ranks(3, gather) == [(None, [0, 1, 2])] * 3


@pytest.mark.parametrize("largest", [-1, 2000])
def test_training_with_all_or_the_large_messages_on_sockets(largest):
    def limit(trainer, step):
        from shardwise.comm import group

        group.LARGEST_SHARED = largest

    check_matches_reference(tiny(dp=2, ep=2, pp=2, zero=3), steps=1, before_step=limit)
