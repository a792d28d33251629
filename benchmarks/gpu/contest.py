"""What the layer and the step share: their sizes, who can take part, and timing in turns."""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from statistics import median

import torch

from benchmarks.workloads import Workload
from shardwise.config.run import Train
from shardwise.errors import InputError
from shardwise.kernels.device import Mark
from shardwise.kernels.triton_moe.needs import check_triton

PEER = "transformers"
WARM_UP, ROUNDS, CALLS = 3, 7, 3  # calls, turns of each contender, and calls in a turn

# Three copies of this model fit in 80 GB with their optimizers, so that they can take turns.
_STEP = Workload(
    layers=4,
    hidden=2048,
    heads=16,
    kv_heads=4,
    vocab=32_768,
    seq_len=4096,
    global_batch=4,
    experts=32,
    expert_ffn=768,
    top_k=8,
)
_TINY = replace(_STEP, layers=1, hidden=32, heads=4, vocab=64, seq_len=16, experts=8, expert_ffn=16, top_k=2)
STEPS = {"cuda": _STEP, "cpu": _TINY}
LAYERS = {"cuda": replace(_STEP, hidden=4096, global_batch=8, experts=128, expert_ffn=1024), "cpu": _TINY}


def entrants(device: torch.device) -> list[str]:
    """Values of `train.expert_kernels`, and the peer. It prints why any is left out."""
    names = ["pytorch"]
    try:
        check_triton(Train(), device)
        names.append("triton")
    except InputError as error:
        print(f"Skipped triton: {error}.")
    if find_spec(PEER):
        return [*names, PEER]
    print(f"Skipped {PEER}: it is not installed.")
    return names


def describe(device: torch.device) -> str:
    name = f"{torch.cuda.get_device_name(device)}, bf16" if device.type == "cuda" else "A rehearsal on a CPU, fp32"
    return f"{name}, torch {torch.__version__}, medians of {ROUNDS} turns."


def in_turns(contenders: dict[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    """The seconds of a call. Taking turns spreads the drift of a GPU that heats up over all of them."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for calls in (WARM_UP, *[CALLS] * ROUNDS):
        for name, call in contenders.items():
            start = Mark(device)
            for _ in range(calls):
                call()
            seconds[name].append(Mark(device).seconds_since(start) / calls)
    return {name: median(each[1:]) for name, each in seconds.items()}


def over_peer(seconds: dict[str, float], name: str) -> str:
    return f"{seconds[PEER] / seconds[name]:.2f}x" if PEER in seconds else "-"
