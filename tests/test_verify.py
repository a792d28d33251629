"""`verify` finds planted faults, forgives rounding ties, and shrinks what is too large."""

import pytest
import torch
from rig import judge, set_weights, succeed, tiny, with_trainers

from shardwise.arch.placement import count_parameters
from shardwise.checkpoint.sources import first_weights
from shardwise.cli.verify import print_report
from shardwise.config.load import load_run
from shardwise.model import router
from shardwise.program.lower import lower
from shardwise.verify.report import Report
from shardwise.verify.run import start_judging
from shardwise.verify.shrink import MAX_PARAMETERS, lost_features, shrink


def test_an_expert_gradient_scaled_by_ep_is_named(capsys):
    def plant(trainer, step):
        (bucket,) = trainer.store.units["experts.2"]
        reduce = bucket.reduce
        bucket.reduce = lambda: reduce().then(lambda _: bucket.own_grads.mul_(trainer.run.layout.ep))

    report, _ = judge(tiny(dp=4, ep=2), steps=1, before_step=plant)
    wrong = [each for each in report.faults if each.check == "gradient"]
    assert {each.subject for each in wrong} == {
        f"layers.2.experts.{e}.{m}" for e in range(4) for m in ("gate", "up", "down")
    }
    print_report(report, 1)
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("layers.2.experts.", "2 times the reference", "DISAGREES"))


def test_a_router_gradient_not_summed_over_tp_is_named():
    def plant(trainer, step):
        bucket = next(each for each in trainer.store.units["layer.1"] if "layers.1.router" in each.weights)
        reduce = bucket.reduce

        def all_but_the_router():
            grad = bucket.weights["layers.1.router"].grad
            own = grad.clone()
            return reduce().then(lambda _: grad.copy_(own))

        bucket.reduce = all_but_the_router

    report, _ = judge(tiny(tp=2, zero=0), steps=1, before_step=plant)
    named = {(each.check, each.subject) for each in report.faults if each.check in ("gradient", "copies")}
    assert named == {("gradient", "layers.1.router"), ("copies", "layers.1.router")}


def test_a_tied_weight_counted_twice_in_the_norm_is_named():
    def plant(trainer, step):
        trainer.updater.counted = trainer.store.buckets

    report, _ = judge(tiny(pp=2, model={"tie_embeddings": True}), steps=1, before_step=plant)
    assert [(each.subject, each.remark) for each in report.faults if each.check == "norm"] == [
        ("embed", "counted 2 times in the norm")
    ]


def test_a_wrong_update_is_named():
    def plant(trainer, step):
        adam = trainer.updater.optimizers[trainer.store.units["embed"][0]]
        adam._groups = {rates._replace(weight_decay=0.0): spans for rates, spans in adam._groups.items()}

    report, _ = judge(tiny(), steps=1, before_step=plant)
    assert [(each.check, each.subject) for each in report.faults] == [("update", "embed")]


def test_an_update_that_is_left_out_shows_even_in_sixteen_bit_weights():
    def plant(trainer, step):
        trainer.updater.optimizers[trainer.store.units["embed"][0]].step = lambda *arguments: None

    run = tiny(train={"precision": "bf16", "master_weights": "16-bit"}, optimizer={"lr": 1e-4})
    report, _ = judge(run, steps=1, before_step=plant)
    assert [(each.check, each.subject) for each in report.faults] == [("update", "embed")]


def test_ranks_that_all_start_with_the_first_experts_are_named():
    run = tiny(dp=2, ep=2)
    source = first_weights(run, None)

    def on_rank(trainer):
        trainer.store.fill(lambda shard: source(shard.renamed(shard.name.replace("experts.2", "experts.0"))))
        return start_judging(trainer, source, 1, Report("")).report

    faults = with_trainers(run, on_rank)[0].faults
    assert {(each.check, each.subject.split(".")[3]) for each in faults} == {("start", "2")}


def test_rounding_that_a_model_magnifies_is_measured_and_hides_no_fault():
    run = tiny(model={"init_std": 0.5, "layers": 6, "qk_norm": "none"})
    report, _ = judge(run, steps=1)
    assert report.agrees
    assert report.widened

    def plant(trainer, step):
        (bucket,) = trainer.store.units["embed"]
        bucket.reduce = lambda reduce=bucket.reduce: reduce().then(lambda _: bucket.own_grads.mul_(1.05))

    report, _ = judge(run, steps=1, before_step=plant)
    assert [each.subject for each in report.faults if each.check == "gradient"] == ["embed"]


def test_a_nan_gradient_is_a_fault():
    def plant(trainer, step):
        (bucket,) = trainer.store.units["embed"]
        bucket.reduce = lambda reduce=bucket.reduce: reduce().then(lambda _: bucket.own_grads[:1].fill_(torch.nan))

    report, _ = judge(tiny(), steps=1, before_step=plant)
    assert ("gradient", "embed") in {(each.check, each.subject) for each in report.faults}


def _choose_the_last_two(trainer, step):
    router.choose = lambda scores, *settings: torch.tensor([[3, 2]]).repeat(len(scores), 1)


def test_a_route_that_flips_on_a_tie_is_reported_and_forgiven():
    def tie(trainer, step):
        def nearly_equal(weights):
            for layer in range(4):
                weights[f"layers.{layer}.router"].mul_(1e-7)

        set_weights(trainer, nearly_equal)
        _choose_the_last_two(trainer, step)

    report, _ = judge(tiny(), steps=1, before_step=tie)
    assert report.agrees
    assert report.ties > 0


def test_a_route_that_is_no_tie_is_a_fault():
    report, _ = judge(tiny(), steps=1, before_step=_choose_the_last_two)
    assert {each.check for each in report.faults} == {"routes"}


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("qwen3-235b-a22b", "dp=32 tp=8 pp=4 ep=32 etp=2 zero=3 schedule=interleaved chunks=3 overlap=true"),
        ("llama-3.1-405b", "dp=16 tp=8 pp=16 cp=4 recompute=full"),
        ("mixtral-8x7b", "dp=8 ep=8 pp=3 stages=[10,12,10]"),
        ("mixtral-8x22b", "dp=4 tp=16 ep=8"),
        ("deepseek-v3", "dp=128 pp=16 ep=64 schedule=dualpipe-v overlap=true"),
    ],
)
def test_shrinking_keeps_the_structure(model, layout):
    keys = [f"layout.{each}" for each in layout.split()]
    given = load_run("demo", [f"model.source={model}", "train.global_batch=1024", "train.seq_len=8192", *keys])
    small = shrink(given, max_ranks=16)
    lower(small)
    assert small.layout.ranks <= 16
    assert count_parameters(small.model)[0] <= MAX_PARAMETERS
    assert lost_features(given, small) == []
    for key in ("zero", "schedule", "chunks", "overlap", "recompute"):
        assert getattr(small.layout, key) == getattr(given.layout, key)
    assert (small.model.kv_heads < small.model.heads) == (given.model.kv_heads < given.model.heads)


@pytest.mark.parametrize(
    "preset",
    [
        "gpt2",
        "qwen3-235b-a22b",
        "olmoe-1b-7b",
        "deepseek-v3",
        "glm-4.5",
        "glm-5",
        "gpt-oss-20b",
        "qwen3.5-35b-a3b",
        "nemotron-3-nano-30b-a3b",
    ],
)
def test_a_preset_shrinks_to_a_model_that_agrees(preset):
    given = load_run("demo", [f"model.source={preset}", "train.global_batch=2", "train.seq_len=32"])
    report, _ = judge(shrink(given, max_ranks=2), steps=1)
    assert report.faults == []


def test_what_the_ranks_cannot_hold_is_named():
    given = tiny(dp=2, tp=2, pp=2)
    assert lost_features(given, shrink(given, max_ranks=4)) == ["layout.dp"]


def test_the_command_shrinks_a_large_job_and_says_how():
    layout = ["layout.dp=64", "layout.ep=32", "layout.pp=4", "train.global_batch=512", "train.seq_len=4096"]
    said = succeed("verify", "demo", "model.source=qwen3-30b-a3b", *layout, "--max-ranks", 4, "--steps", 1)
    assert all(words in said for words in ("layout.dp 64 → 2", "model.hidden 2048 → 64", "agrees"))
