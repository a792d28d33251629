"""The test rig: a tiny MoE, real gloo ranks from a warm fork server, and the comparison with one plain process."""

import pickle
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import cloudpickle
import numpy as np
import torch
from stand_in_gpu import for_new_ranks
from stand_in_gpu.card import card, on_gpu, plainly, tensors_in
from typer.testing import CliRunner

from shardwise.arch.placement import logical_tensors
from shardwise.arch.routing import Routing
from shardwise.checkpoint.sources import first_weights
from shardwise.cli import app
from shardwise.config.load import make_run, merge
from shardwise.config.run import Run, Train
from shardwise.data.dataset import Dataset
from shardwise.data.tokens import Tokens
from shardwise.launcher.launch import launch
from shardwise.model.router_losses import Counts, RouterLosses
from shardwise.optim.initial import initial_values
from shardwise.train.callbacks import Callback
from shardwise.train.engine import Engine
from shardwise.verify.report import Report
from shardwise.verify.run import judged_steps, start_judging

EVERYTHING_ON_THE_STAND_IN = False  # `pytest --stand-in` sets it
TINY = {
    "model": {
        "layers": 4,
        "hidden": 32,
        "heads": 4,
        "kv_heads": 2,
        "vocab": 101,
        "ffn": 48,
        "experts": 4,
        "expert_ffn": 24,
        "top_k": 2,
        "init_std": 0.1,
    },
    "routing": {"aux_loss": 0.01},
    "train": {"seq_len": 16, "global_batch": 8, "steps": 10, "device": "cpu"},
    "optimizer": {"lr": 1e-3},
}


def tiny(**changes):
    """The rig's run. A keyword is a table of the run file, or else a key of its layout."""
    tables = {key: changes.pop(key) for key in list(changes) if key in Run.model_fields}
    return make_run(merge(TINY, tables | {"layout": changes}))


def _call(pickled, rank):
    return pickle.loads(pickled)(rank)


def on_ranks(ranks, function, device="cpu", stand_in=None):
    """Calls `function(rank)` in each of `ranks` processes that have joined a process group; gives their results.

    With `stand_in`, which is True or the card's options, they run on the stand-in GPU.
    """
    work, train = partial(_call, cloudpickle.dumps(function)), Train(device="cuda" if stand_in else device)
    with for_new_ranks(**{} if stand_in is True else stand_in) if stand_in else nullcontext():
        return launch(work, ranks, train, on_event=lambda event: None, timeout_s=180)


def with_trainers(run, function, pretrained=None, stand_in=None):
    """Calls `function(trainer)` on each rank of the run."""

    def on_rank(rank):
        if rank.device.type == "cpu":
            torch.use_deterministic_algorithms(True)  # fills each new buffer with NaN, which shows if it is read
        return function(Engine(run, rank.device, pretrained))

    return on_ranks(run.layout.ranks, on_rank, run.train.device, stand_in or EVERYTHING_ON_THE_STAND_IN)


def watch(trainer, **methods):
    """Adds a callback with these functions for methods."""
    trainer.callbacks.append(callback := Callback())
    vars(callback).update(methods)
    return callback


def _off_the_stand_in(function, *arguments):
    """Given only tensors of the host, the reference has nothing for the stand-in to check, and is quicker without."""
    with plainly():
        card.guard("the reference", tensors := tensors_in(arguments), [])
        if not on_gpu(*tensors):
            return function(*arguments)
    return function(*arguments)


def judge(run, dataset=None, steps=3, before_step=None, pretrained=None, stand_in=None, given=None):
    """The report of `verify` and what was seen in each step. `before_step(trainer, step)` may meddle."""

    def on_rank(trainer):
        report, seen = Report(trainer.mesh.device.type), []
        judging = start_judging(trainer, first_weights(run, pretrained), 1, report)
        if trainer.mesh.device.type == "cuda":
            judging.examine = partial(_off_the_stand_in, judging.examine)
        observations = judged_steps(trainer, dataset or Dataset.random(run, steps), range(1, steps + 1), judging, given)
        connected = set(card.links)
        for step in range(1, steps + 1):
            for bucket in trainer.store.buckets:
                bucket.own_grads.fill_(torch.nan)  # nothing of the last step may count
            if before_step:
                before_step(trainer, step)
            seen.append(next(observations))
        assert card.links == connected, "a link was left to be connected within a step"
        assert not card.collectives, "a collective was never waited for"
        return report, seen

    return with_trainers(run, on_rank, pretrained, stand_in)[0]


def check_matches_reference(run, **how):
    """Loss, gradients, norm, update and copies all agree with one process. Gives what was seen in each step."""
    report, seen = judge(run, **how)
    assert report.faults[:5] == []
    assert report.agrees
    in_16_bits = run.train.precision in ("bf16", "fp16", "fp8") or (
        run.train.precision == "auto" and report.device != "cpu"
    )
    assert not report.widened or in_16_bits
    return seen


def set_weights(trainer, change):
    """Starts from fresh weights again, after `change(weights)` has altered the whole tensors in place."""
    run = trainer.run
    weights = {each.name: initial_values(each, run.seed, run.model.init_std) for each in logical_tensors(run.model)}
    change(weights)
    trainer.store.fill(lambda shard: weights[shard.name][shard.index])


def steer(weights, favoured, strength=1.0):
    """Sends every token to the experts `favoured(layer)`, by a large first feature that only the routers read."""
    weights["embed"][:, 0] = 1.0
    for name, weight in weights.items():
        if name.endswith("router"):
            weight[:, 0] = 0
            weight[list(favoured(int(name.split(".")[1]))), 0] = strength
        elif name.endswith((".o", ".down")):
            weight[0] = 0


def dataset_of(run, tokens, labelled=None):
    """`tokens` in the order given; with `labelled=False`, the language-model loss is off."""
    tokens = np.asarray(tokens).ravel()
    mask = None if labelled is None else np.broadcast_to(labelled, tokens.shape)
    in_order = run.model_copy(update={"data": run.data.model_copy(update={"shuffle": False})})
    return Dataset(in_order, [Tokens("test tokens", tokens, mask)])


def random_tokens(run, steps=3):
    return np.random.default_rng(0).integers(run.model.vocab, size=steps * run.tokens_per_step + 1)


def top_1_balance_loss(logits, real):
    """Of one sequence."""
    counts = Counts.of(logits.argmax(1, keepdim=True), torch.zeros_like(real).long(), real, 1, logits.shape[1])
    return RouterLosses.apply(logits, logits.softmax(1), counts, None, [torch.ones(())] * 2, Routing(), 1)[1][0].item()


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def name_of(options):
    return "-".join(name_of(v) if isinstance(v, dict) else f"{key}={v}" for key, v in options.items()) or "alone"


def command(*arguments):
    return [sys.executable, "-m", "shardwise", *map(str, arguments)]


def call(*arguments):
    """The command in this process, so that its ranks come from the warm fork server. Gives its status and output."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.stdout


def succeed(*arguments):
    status, said = call(*arguments)
    assert status == 0, said
    return said


def shardwise(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=300, **options)
