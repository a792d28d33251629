"""PyTorch's own tensor parallelism, pipelines and sharded weights, on the same model as the other peers."""

from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module

from benchmarks.peers import adamw, clip_shards, load, plain_step
from benchmarks.workloads import CLIP_NORM, MICRO_BATCHES, RANKS, Contender, Step, Workload


def dtensor_tp(workload: Workload, folder: Path) -> Step:
    """Megatron's split of every matrix and of the vocabulary, for a dense model."""
    model, samples = load(folder), workload.samples(folder)
    columns, rows = ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"), ("self_attn.o_proj", "mlp.down_proj")
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        **{f"model.layers.*.{name}": ColwiseParallel() for name in columns},
        **{f"model.layers.*.{name}": RowwiseParallel() for name in rows},
        "lm_head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    parallelize_module(model, init_device_mesh("cpu", (RANKS,)), plan)
    optimizer, parameters = adamw(model), list(model.parameters())
    split = [each for each in parameters if isinstance(each, DTensor)]
    of_heads = [each for name, each in model.named_parameters() if name.endswith(("q_norm.weight", "k_norm.weight"))]

    def step(n: int) -> float:
        with loss_parallel():
            loss = _loss(model(input_ids=samples[n, :, :-1], use_cache=False).logits, samples[n, :, 1:])
            loss.backward()
        for work in [dist.all_reduce(each.grad, async_op=True) for each in of_heads]:
            work.wait()
        clip_shards(split if dist.get_rank() else parameters, CLIP_NORM, parameters)
        optimizer.step()
        optimizer.zero_grad()
        return loss.full_tensor().item()

    return step


def pipelining(workload: Workload, folder: Path) -> Step:
    """1F1B over two stages, cut where their FLOPs are closest."""
    model, samples, first = load(folder), workload.samples(folder), dist.get_rank() == 0
    body, cut = model.model, workload.even_cut
    body.layers = body.layers[:cut] if first else body.layers[cut:]
    if first:
        body.norm, model.lm_head = nn.Identity(), nn.Identity()
    else:
        body.embed_tokens = None
    stage = PipelineStage(_Stage(model), dist.get_rank(), RANKS, model.device)
    schedule, optimizer = Schedule1F1B(stage, MICRO_BATCHES, _loss), adamw(model)

    def step(n: int) -> float:
        losses: list[Tensor] = []
        if first:
            schedule.step(samples[n, :, :-1].contiguous(), return_outputs=False)
        else:
            schedule.step(target=samples[n, :, 1:].contiguous(), losses=losses, return_outputs=False)
        clip_shards(list(model.parameters()), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return RANKS * sum(each.item() for each in losses) / MICRO_BATCHES  # the harness takes the mean of the ranks

    return step


def fsdp2(workload: Workload, folder: Path) -> Step:
    """Each layer's weights are gathered for forward and again for backward, as in ZeRO 3."""
    model, mesh = load(folder), init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return plain_step(model, workload.samples(folder), clip_shards)


class _Stage(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(**{"inputs_embeds" if x.is_floating_point() else "input_ids": x}, use_cache=False).logits


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


CONTENDERS: dict[str, Contender] = {"dtensor tp2": dtensor_tp, "pipelining pp2": pipelining, "fsdp2": fsdp2}
