"""What `probe` measures on each rank, with the kernels and collectives that training uses. All ranks work at once."""

import platform
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.comm.group import Group
from shardwise.config.computer import physical_memory
from shardwise.config.run import Precision
from shardwise.kernels.attention import Mask, tile_backward, tile_forward
from shardwise.kernels.device import DTYPES, Mark, abilities, peak_flops
from shardwise.kernels.mlp import SWIGLU, activate
from shardwise.kernels.norm import Norm
from shardwise.kernels.products import add_product, product
from shardwise.kernels.rows import add_rows, pick
from shardwise.kernels.weight import Backlog, Weight
from shardwise.plan.prices import moved
from shardwise.plan.rates import Operation
from shardwise.plan.readings import Readings
from shardwise.train.rank import Rank

T = TypeVar("T")
# Rows, columns and inner size on a CPU; a GPU's are `GPU_SCALE` times as long.
SHAPES = ((512, 1024, 512), (1024, 256, 256), (512, 2048, 128), (128, 256, 256), (256, 128, 1024), (32, 256, 256))
GPU_SCALE = 8
HEAD_WIDTH = 64
CACHE_BYTES = 2**25
REPEATS = 9
LEAST_SECONDS = 0.003  # of one timed batch of calls
MOST_SECONDS = 0.15  # of all the batches together, unless one call takes longer


def measure(rank: Rank) -> Readings:
    device, hosts = rank.device, from_all(platform.node())
    able, scale = abilities(device), 1 if device.type == "cpu" else GPU_SCALE
    nodes = [tuple(i for i, host in enumerate(hosts) if host == name) for name in dict.fromkeys(hosts)]
    rails = [tuple(node[i] for node in nodes if i < len(node)) for i in range(max(map(len, nodes)))]
    readings = Readings(hosts[rank.index], *_describe(device), able, torch.get_num_threads())
    precisions: list[Precision] = ["fp32", "bf16", "fp16"] if able.cpu or able.bf16 else ["fp32", "fp16"]
    for precision in precisions:
        rank.report(f"{precision} products")
        readings.peaks[precision] = peak_flops(device, DTYPES[precision])
        new = partial(torch.randn, dtype=DTYPES[precision], device=device)
        shapes = [(rows * scale, columns * scale, inner * scale) for rows, columns, inner in SHAPES]
        readings.products[precision] = [(*shape, _time_products(new, *shape)) for shape in shapes]
        readings.attention[precision] = [_time_attention(new, keys * scale) for keys in (64, 512)]
    rank.report("memory")
    readings.streams = [_time_stream(device, 4**power) for power in range(3, 12 if able.cpu else 15)]
    if not able.cpu:
        host, there = torch.empty(2**26, pin_memory=True), torch.empty(2**26, device=device)
        readings.host_rate = host.nbytes / _seconds(device, lambda: there.copy_(host, non_blocking=True))
    for curves, partition in ((readings.link, nodes), (readings.network, rails)):
        if max(map(len, partition)) > 1:
            rank.report("collectives")
            own = next(each for each in partition if rank.index in each)
            handle, _ = dist.new_subgroups_by_enumeration([list(each) for each in partition])
            group = Group(own, own.index(rank.index), handle).connected(device)
            for power in range(5, 12 if able.cpu else 14) if group.size > 1 else ():
                for operation, point in _time_collectives(group, device, 4**power):
                    curves.setdefault(operation, []).append(point)
    return readings


def from_all(value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _describe(device: torch.device) -> tuple[str, int]:
    """A name, and the bytes of the GPU or of all the machine that this process may use."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device), torch.cuda.get_device_properties(device).total_memory
    limit = Path("/sys/fs/cgroup/memory.max")
    allowed = [int(text)] if limit.is_file() and (text := limit.read_text().strip()).isdecimal() else []
    return f"{platform.machine()} CPU", min([physical_memory(), *allowed])


def _seconds(device: torch.device, work: Callable[[], object], calls: int = 0) -> float:
    """The median for one call. Ranks that call a collective must agree on `calls`."""

    def batch(count: int) -> float:
        start = Mark(device)
        for _ in range(count):
            work()
        return Mark(device).seconds_since(start) / count

    batch(1)
    once = LEAST_SECONDS if calls else batch(1)
    calls = calls or max(1, min(200, round(LEAST_SECONDS / once)))
    return statistics.median(batch(calls) for _ in range(max(1, min(REPEATS, int(MOST_SECONDS / once)))))


def _time_products(new: Callable[..., Tensor], rows: int, columns: int, inner: int) -> float:
    """The mean over the three ways in which training multiplies."""
    x, d_out = new(rows, inner), new(inner, rows)
    turns = _turns(4 * (columns * inner + rows * columns))
    weights = cycle([(new(columns, inner), new(inner, columns), new(rows, columns).float()) for _ in range(turns)])

    def work() -> None:
        weight, other, total = next(weights)
        product(x, weight.mT)
        product(x, other)
        add_product(total, d_out.mT, other, overwrite=True)

    return _seconds(x.device, work) / 3


def _turns(size: int) -> int:
    """Operands of this size that must take turns for each to have left the cache, as a model's weights do."""
    return max(1, min(128, CACHE_BYTES // size))


def _time_attention(new: Callable[..., Tensor], keys: int) -> tuple[int, int, int, float]:
    """FLOPs, keys, head width and seconds, forward and backward."""
    heads, mask = (4 if keys == 512 else 32), Mask(causal=False)
    q, k, v = (new(1, keys, heads, HEAD_WIDTH).transpose(1, 2) for _ in range(3))

    def work() -> None:
        out, lse = tile_forward(q, k, v, mask, HEAD_WIDTH**-0.5)
        tile_backward(out, q, k, v, out, lse, mask, HEAD_WIDTH**-0.5)

    return 14 * heads * keys**2 * HEAD_WIDTH, keys, HEAD_WIDTH, _seconds(q.device, work)


def _time_stream(device: torch.device, count: int) -> tuple[float, float]:
    """Bytes and seconds of the average kernel in a mix like a step's, from picking rows to adding them back."""
    operands = cycle([torch.randn(3, count // 64, 64, device=device) for _ in range(_turns(4 * count))])
    order, norm = torch.randperm(count // 64, device=device), Norm(Weight(Backlog()), eps=1e-6)
    norm.weight.data = torch.ones(64, device=device)

    def work() -> None:
        rows, stream, total = next(operands)
        inner = rows.new_empty(len(rows), 32)
        activate(inner, pick(rows, order), None, SWIGLU, 0.0)
        add_rows(total, order, norm(rows + stream))

    return 4 * count * 11.5 / 5, _seconds(device, work) / 5


def _time_collectives(
    group: Group, device: torch.device, count: int
) -> Iterator[tuple[Operation, tuple[float, float]]]:
    part = torch.zeros(max(1, count // group.size), device=device)
    whole, splits = part.repeat(group.size), [len(part)] * group.size
    calls: dict[Operation, Callable[[], object]] = {
        "all_reduce": lambda: group.all_reduce(whole).wait(),
        "all_gather": lambda: group.all_gather(part, whole).wait(),
        "reduce_scatter": lambda: group.reduce_scatter(whole).wait(),
        "all_to_all": lambda: group.all_to_all(whole, splits, splits).wait(),
        "send": lambda: group.pass_on([whole]).wait(),
    }
    for operation, call in calls.items():
        yield operation, (moved(operation, whole.nbytes, group.size), _seconds(device, call, 4 if count < 2**18 else 1))
