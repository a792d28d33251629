"""NCCL, on gloo. gloo works on copies, and the real buffers are out of bounds until the collective is waited for.

As in NCCL, a link between two ranks is connected at its first use, which blocks the host until the peer uses it too.
"""

import sys
import time
from functools import partial

import torch.distributed as dist
from torch.distributed import distributed_c10d

from stand_in_gpu.card import LAUNCH_S, Flight, RuleBroken, card, on_gpu, plainly, spoil

_host_groups = set()  # those for which gloo was really asked


class Work:
    def __init__(self, what, group, reads, writes, start, peers=None):
        """`start(reads, writes)` gives gloo's work on their copies. `peers` has the bytes that go to each rank."""
        with plainly():
            for each in (*reads, *writes):
                if not (on_gpu(each) and each.is_contiguous()):
                    raise RuleBroken(f"NCCL's {what} takes only contiguous tensors on the GPU")
            card.guard(f"NCCL's {what}", reads, writes)
            card.used_groups.add(group)
            self._copies = [each.detach().clone() for each in writes]
            self._sent = [each.detach().clone() for each in reads]
            self._works = start(self._sent, self._copies)
            size = max((each.nbytes for each in (*reads, *writes)), default=0)
            ranks = dist.get_process_group_ranks(group)
            card.clock += LAUNCH_S + _seconds(dict.fromkeys(ranks, size / len(ranks)) if peers is None else peers)
        self._flight = Flight(f"NCCL's {what}", reads, writes)
        card.collectives.append(self._flight)

    def wait(self):
        if self._flight in card.collectives and not card.on_side_stream:  # which holds up only that stream
            with plainly():
                for work in self._works:
                    work.wait()
                for tensor, values in zip(self._flight.writes, self._copies, strict=True):
                    tensor.data.copy_(values)
            card.collectives.remove(self._flight)
        return True


def _seconds(bytes_to):
    own, near, far = card.node_of(card.rank), 0, 0
    for rank, size in bytes_to.items():
        node = card.node_of(rank)
        slowness = 10 if {own, node} & set(card.slow_nodes) else 1
        near += slowness * size / card.link_gb_s * (node == own and rank != card.rank)
        far += slowness * size / card.network_gb_s * (node != own)
    return max(near, far) / 1e9


def _connect(group, to, of):
    """Nothing of a batch is launched before all its links are there."""
    own, store = dist.get_rank(), distributed_c10d._get_default_store()
    links = {(own, peer) for peer in to} | {(peer, own) for peer in of}
    new = {f"link {group.group_name}: {sender} to {receiver}" for sender, receiver in links if sender != receiver}
    new -= card.links
    if new and group not in card.used_groups and len(links) < group.size():
        raise RuleBroken("the first use of an NCCL group must involve all its ranks")
    for link in new:
        store.add(link, 1)
    deadline = time.monotonic() + card.patience_s
    while waiting := sorted(link for link in new if store.add(link, 0) < 2):
        if time.monotonic() > deadline:
            raise RuleBroken(f"NCCL would hang: rank {own} waits for the first connection of {waiting[0]}")
        time.sleep(0.005)
    card.links |= new


def _done(work, async_op):
    return work if async_op else work.wait() and None


def all_reduce(real, group, tensor, op=dist.ReduceOp.SUM, async_op=False):
    return _done(Work("all_reduce", group, [], [tensor], lambda _, w: [real(w[0], op, group, True)]), async_op)


def broadcast(real, group, tensor, src, async_op=False):
    return _done(Work("broadcast", group, [], [tensor], lambda _, w: [real(w[0], src, group, True)]), async_op)


def gather_or_scatter(real, group, output, given, async_op=False):
    def start(reads, writes):
        return [real(spoil(writes[0]), reads[0], group=group, async_op=True)]

    return _done(Work(real.__name__, group, [given], [output], start), async_op)


def all_to_all_single(real, group, output, given, received, sent, async_op=False):
    ranks = dist.get_process_group_ranks(group)
    _connect(group, ranks, ranks)  # for empty messages too
    peers = {rank: given.nbytes * count / sum(sent) for rank, count in zip(ranks, sent, strict=True) if count}

    def start(reads, writes):
        return [real(spoil(writes[0]), reads[0], received, sent, group, True)]

    return _done(Work("all_to_all", group, [given], [output], start, peers), async_op)


def batch_isend_irecv(real, operations):
    group = operations[0].group
    if group in _host_groups:
        return real(operations)
    sends, receives = ([each for each in operations if each.op is kind] for kind in (dist.isend, dist.irecv))
    _connect(group, *([each.peer for each in some] for some in (sends, receives)))

    def start(reads, writes):
        pairs = zip(receives + sends, writes + reads, strict=True)
        return real([dist.P2POp(each.op, tensor, each.peer, group) for each, tensor in pairs])

    reads, writes = ([each.tensor for each in some] for some in (sends, receives))
    return [Work("send or receive", group, reads, writes, start, {each.peer: each.tensor.nbytes for each in sends})]


def of_objects(real, group, *args, **kwargs):
    card.host_waits_for(real.__name__)
    card.used_groups.add(group)
    with plainly():
        return real(*args, group=group, **kwargs)


def _replace(name, make):
    """Also where a module has kept the function under a name of its own."""
    if real := getattr(dist, name, None):
        own = make(real)
        for module in [dist, *(each for key, each in list(sys.modules.items()) if key.startswith("shardwise."))]:
            for key in [key for key, value in vars(module).items() if value is real]:
                setattr(module, key, own)


def _collective(stand_in, group_at, real):
    def call(*args, **kwargs):
        rest = list(args)
        group = (rest.pop(group_at) if len(rest) > group_at else kwargs.get("group")) or dist.group.WORLD
        if group in _host_groups:
            return real(*args, **kwargs)
        return stand_in(real, group, *rest, **{key: value for key, value in kwargs.items() if key != "group"})

    return call


def install():
    for stand_in, group_at, names in (
        (all_reduce, 2, "all_reduce"),
        (broadcast, 2, "broadcast"),
        (gather_or_scatter, 2, "all_gather_single all_gather_into_tensor"),
        (gather_or_scatter, 3, "reduce_scatter_single reduce_scatter_tensor"),
        (all_to_all_single, 4, "all_to_all_single"),
        (of_objects, 0, "barrier"),
        (of_objects, 2, "all_gather_object broadcast_object_list"),
        (of_objects, 3, "gather_object"),
    ):
        for name in names.split():
            _replace(name, partial(_collective, stand_in, group_at))
    _replace("batch_isend_irecv", lambda real: partial(batch_isend_irecv, real))
    initialize, subgroups = dist.init_process_group, dist.new_subgroups_by_enumeration

    def init_process_group(backend, *args, **kwargs):
        if backend == "nccl" and not card.has_context:
            raise RuleBroken("NCCL would take GPU 0, since this rank has not set its own")
        with plainly():
            initialize("gloo", *args, **kwargs)
        _host_groups.update([dist.group.WORLD] * (backend == "gloo"))

    def new_subgroups(ranks, timeout=None, backend=None):
        with plainly():
            own, every = subgroups(ranks, timeout, "gloo")
        _host_groups.update([own] * (backend == "gloo" or dist.group.WORLD in _host_groups))
        return own, every

    def backend_of(group=None):
        return "gloo" if (group or dist.group.WORLD) in _host_groups else "nccl"

    dist.init_process_group, dist.new_subgroups_by_enumeration = init_process_group, new_subgroups
    dist.get_backend = dist.get_backend_config = backend_of
