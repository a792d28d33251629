"""The planner against the real code on `meta`, and that against real ranks on the CPU."""

import json
import random
from collections import Counter

import pytest
import torch
from random_runs import HYBRID, NETWORKED, TUNED, random_run
from rig import name_of, on_ranks, succeed, tiny, watch

from shardwise.comm.group import Group
from shardwise.config.load import changed, load_run, merge
from shardwise.data.dataset import Dataset
from shardwise.kernels.counting import Count
from shardwise.kernels.device import abilities
from shardwise.measure.dry_run import dry_run, with_forced_routing
from shardwise.plan.floors import Floors
from shardwise.plan.planner import plan
from shardwise.train.engine import Engine


def both(run, rank):
    run = with_forced_routing(run)
    stage, place = divmod(rank, run.layout.stage_ranks)
    return plan(run, place).stages[stage], dry_run(run, rank)


@pytest.mark.parametrize(
    "seed",
    [*range(17), 235, 242, 427, *range(HYBRID, HYBRID + 6), *range(TUNED, TUNED + 8), *range(NETWORKED, NETWORKED + 9)],
)
def test_the_planner_agrees_with_the_dry_run(seed):
    run = random_run(seed, cluster="cpu" if seed % 10 == 9 else None)
    planned, real = both(run, random.Random(seed).randrange(run.layout.ranks))
    assert (planned.flops, planned.bytes) == (real.flops, real.bytes)
    assert planned.peak == pytest.approx(real.peak, rel=0.02)
    assert planned.resting == pytest.approx(real.resting, rel=1e-3)
    if run.cluster.name != "cpu":  # there, converting the operands of a 16-bit matmul is part of that matmul's price
        assert planned.traffic == pytest.approx(real.traffic, rel=0.25 if run.layout.cp > 1 else 0.1)


WIDE = {"layers": 2, "hidden": 1024, "heads": 16, "kv_heads": 16, "ffn": 2048, "expert_ffn": 512, "vocab": 4096}


@pytest.mark.parametrize(
    "options",
    [
        {"model": {"experts": 0}},
        {"model": {"experts": 0, "vocab": 50_000}, "tp": 2, "recompute": "full"},
        {"model": {"experts": 0, "attention_dropout": 0.1}},
        {"model": {"kv_rank": 128, "qk_norm": "none", "rope": {"width": 32}, "shared_ffn": 512}},
        {"dp": 4, "ep": 4, "zero": 3},
        {"dp": 2, "pp": 2, "schedule": "zero-bubble", "optimizer": {"freeze": ["*.experts.*"]}},
        {"cluster": {"name": "cpu"}, "train": {"precision": "fp32"}},
    ],
    ids=name_of,
)
def test_the_planner_counts_the_memory_traffic_of_the_real_kernels(options):
    usual = {"model": WIDE, "train": {"seq_len": 4096, "global_batch": 4, "precision": "bf16"}}
    planned, real = both(tiny(**merge(usual, options)), rank=0)
    assert planned.traffic == pytest.approx(real.traffic, rel=0.05)


def test_a_rank_of_a_job_of_65536_gpus_runs_alone():
    sizes = [
        "model.layers=6",
        "model.experts=256",
        "layout.dp=16384",
        "train.global_batch=32768",
        "cluster.load='balanced'",
    ]
    planned, real = both(load_run("city-1024", sizes), rank=40_000)
    assert (planned.flops, planned.bytes) == (real.flops, real.bytes)
    assert planned.peak == pytest.approx(real.peak, rel=0.02)
    assert real.peak > 2**30


def count_collectives(moved):
    """Of the calls that the trainer makes; on gloo, some of them make further ones."""
    depth = [0]
    sizes = {
        "all_reduce": lambda group, tensor, **how: tensor.nbytes,
        "all_gather": lambda group, part, whole=None: part.nbytes * group.size,
        "reduce_scatter": lambda group, whole: whole.nbytes,
        "all_to_all": lambda group, rows, sent, received: rows.nbytes,
        "exchange": lambda group, sends, receives: sum(tensor.nbytes for tensor, _ in sends),
    }
    for name, size in sizes.items():

        def counting(group, *args, real=getattr(Group, name), name=name, size=size, **how):  # noqa: B008
            if group.size > 1 and not depth[0]:
                moved["send" if name == "exchange" else name] += size(group, *args, **how)
            depth[0] += 1
            pending = real(group, *args, **how)
            depth[0] -= 1
            return pending

        setattr(Group, name, counting)


def on_the_cpu(run, steps):
    """For each rank and step: bytes at rest, at the peak and of collectives, and FLOPs."""

    def on_rank(rank):
        moved, found = Counter(), []
        count_collectives(moved)
        with Count(torch.device("cpu")) as count:
            trainer = Engine(run, rank.device)
            for step in range(1, steps + 1):
                seen = []
                trainer.callbacks.clear()
                watch(
                    trainer,
                    before_action=lambda action, seen=seen: seen or moved.clear(),
                    after_action=lambda *done, seen=seen: seen.append(dict(+moved)),
                )
                resting, count.peak, count.flops = count.live, 0, 0
                samples = Dataset.random(run, steps).step(step, trainer.rows)
                trainer.step(step, samples._replace(labels=samples.tokens))  # all labelled, as in a dry run
                found.append((resting, count.peak, count.flops, seen[-1]))
        return found

    return on_ranks(run.layout.ranks, on_rank)


@pytest.fixture
def this_cpu(tmp_path):
    from shardwise.measure.probe import to_toml
    from shardwise.plan.machine import ClusterFile, preset

    machine = preset("cpu").model_copy(update={"bf16": abilities(torch.device("cpu")).bf16})
    (tmp_path / "cpu.toml").write_text(to_toml(ClusterFile(machine=(machine,))))
    return {"name": str(tmp_path / "cpu.toml")}


@pytest.mark.parametrize(
    "options",
    [
        {"dp": 2, "ep": 2, "pp": 2, "schedule": "zero-bubble", "zero": 2},
        {"tp": 2, "cp": 2, "ep": 2, "etp": 2, "zero": 3, "recompute": "full", "train": {"precision": "bf16"}},
        {"dp": 2, "offload": True, "optimizer": {"name": "muon"}},
    ],
    ids=["pipeline", "tensor-and-context", "muon-offloaded"],
)
def test_the_dry_run_counts_what_real_ranks_do_in_their_first_step_and_their_second(options, this_cpu):
    run = changed(
        tiny(**options, cluster=this_cpu), {"model": {"layers": 2}, "train": {"seq_len": 128, "global_batch": 4}}
    )
    run = with_forced_routing(run)
    for rank, steps in enumerate(on_the_cpu(run, steps=2)):
        dry = dry_run(run, rank)
        assert steps[0] == (dry.resting, dry.peak, dry.flops, dry.bytes)
        assert steps[1][1:] == (pytest.approx(dry.peak, rel=0.01), dry.flops, dry.bytes)


SKEWED = {"model": {"experts": 8, "top_k": 2, "hidden": 256, "expert_ffn": 512}, "train": {"seq_len": 512}}


def test_a_rank_that_gets_every_token_has_four_times_the_work_and_stays_within_the_plan():
    balanced, skewed = (tiny(dp=4, ep=4, cluster={"load": load}, **SKEWED) for load in ("balanced", 3))
    even, worst = (plan(run).workload.load.traffic(0, None) for run in (balanced, with_forced_routing(skewed)))
    assert sum(worst.work) == 4 * sum(even.work)
    planned, real = both(skewed, rank=0)
    assert (planned.flops, planned.bytes) == (real.flops, real.bytes)
    assert both(balanced, rank=0)[1].peak * 1.5 < real.peak <= plan(with_forced_routing(skewed)).fullest.peak * 1.02


@pytest.mark.parametrize(
    "seed", [*range(100, 140), 410, 449, *range(HYBRID, HYBRID + 6), *range(NETWORKED, NETWORKED + 20)]
)
def test_the_bounds_hold(seed):
    run = random_run(seed)
    floors, planned = Floors(run), plan(run)
    assert floors.step_time() <= planned.step_time_s
    assert floors.tensors <= planned.fullest.peak <= floors.ceiling()


def test_the_command_prints_the_dry_run_beside_the_estimate():
    found = json.loads(succeed("plan", "demo", "--dry-run", "--rank", 1, "--json"))
    assert found["dry_run"]["collective_bytes"] == found["estimate"]["collective_bytes"] != {}
    assert found["dry_run"]["peak_bytes"] == pytest.approx(found["estimate"]["peak_bytes"], rel=0.02)
