"""Muon, frozen tensors, the learning-rate schedules and the curriculum."""

import pytest
import torch
import transformers
from rig import check_matches_reference, distance, tiny

from shardwise.config.optimizer import Optimizer
from shardwise.optim.schedule import learning_rate


def rates(steps, **settings):
    return [learning_rate(Optimizer(lr=0.01, **settings), step, steps) for step in range(1, steps + 1)]


def test_muon_takes_the_steps_of_pytorchs_on_matrices_and_on_each_expert():
    run = tiny(dp=2, tp=2, ep=2, etp=2, zero=3, optimizer={"name": "muon", "clip": 0.0, "schedule": "constant"})
    steps = check_matches_reference(run)
    for name in ("layers.0.q", "layers.1.o", "layers.2.experts.3.gate", "layers.2.experts.0.down"):
        weight = steps[0].before.tensors[name].clone()
        theirs = torch.optim.Muon([weight], lr=1e-3, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
        for seen in steps:
            before = seen.before.tensors[name]
            weight.copy_(before).grad = seen.grads.tensors[name]
            theirs.step()
            assert distance(seen.after.tensors[name] - before, weight - before) < 0.05  # theirs iterates in bf16


@pytest.mark.parametrize(
    ("name", "options"),
    [("adamw", {"dp": 2, "pp": 2, "ep": 2, "zero": 2, "offload": True}), ("muon", {"dp": 2, "tp": 2, "zero": 3})],
)
def test_a_group_of_tensors_has_the_update_of_a_run_at_its_own_rate_and_decay(name, options):
    groups = [
        {"match": ["*.router", "layers.1.experts.2.*"], "lr_scale": 0.1, "weight_decay_scale": 0},
        {"match": ["embed", "layers.1.*"], "lr_scale": 3, "weight_decay_scale": 2},
    ]
    usual = {"name": name, "lr": 0.01, "weight_decay": 0.5}
    options = options | {"model": {"layers": 2}}
    (grouped,) = check_matches_reference(tiny(optimizer=usual | {"groups": groups}, **options), steps=1)
    for settings, tensors in (
        ({"lr": 0.001, "weight_decay": 0.0}, ("layers.1.router", "layers.1.experts.2.up")),
        ({"lr": 0.03, "weight_decay": 1.0}, ("embed", "layers.1.q", "layers.1.experts.1.up")),
        ({}, ("head", "layers.0.q")),
    ):
        (plain,) = check_matches_reference(tiny(optimizer=usual | settings, **options), steps=1)
        for tensor in tensors:
            before = plain.before.tensors[tensor]
            assert distance(grouped.after.tensors[tensor] - before, plain.after.tensors[tensor] - before) < 1e-5


@pytest.mark.parametrize(("share", "steps"), [(0.1, 30), (0.03, 50), (0.07, 100)])
def test_a_share_of_warm_up_is_rounded_up_to_whole_steps(share, steps):
    assert rates(steps, warmup_share=share) == rates(steps, warmup_steps={30: 3, 50: 2, 100: 7}[steps])


def test_frozen_tensors_stay_as_they_are_and_out_of_the_norm():
    run = tiny(dp=2, ep=2, optimizer={"freeze": ["*.router", "layers.1.experts.2.gate"], "weight_decay": 0.5})
    (seen,) = check_matches_reference(run, steps=1)
    still = {name for name, weight in seen.after.tensors.items() if torch.equal(weight, seen.before.tensors[name])}
    assert still == {f"layers.{layer}.router" for layer in range(4)} | {"layers.1.experts.2.gate"}
    rest = torch.cat([grad.flatten() for name, grad in seen.grads.tensors.items() if name not in still])
    assert seen.figures["grad_norm"] == pytest.approx(rest.double().norm().item(), rel=1e-6)


@pytest.mark.parametrize(
    ("name", "settings", "theirs"),
    [
        ("linear", {}, {"name": "linear"}),
        (
            "wsd",
            {"min_lr": 0.001, "decay_share": 0.25},
            {
                "name": "warmup_stable_decay",
                "scheduler_specific_kwargs": {"num_decay_steps": 5, "decay_type": "linear", "min_lr_ratio": 0.1},
            },
        ),
    ],
)
def test_a_rate_decays_as_in_transformers(name, settings, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    factor = transformers.get_scheduler(optimizer=optimizer, num_warmup_steps=4, num_training_steps=20, **theirs)
    expected = [0.01 * factor.lr_lambdas[0](done) for done in range(4, 20)]
    assert rates(20, schedule=name, warmup_steps=4, **settings) == pytest.approx(
        [0.0025, 0.005, 0.0075, 0.01, *expected]
    )


def test_one_cycle_is_pytorchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    theirs, expected = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 25, cycle_momentum=False), []
    for _ in range(25):
        expected += theirs.get_last_lr()
        optimizer.step()
        theirs.step()
    assert rates(25, schedule="one-cycle") == pytest.approx(expected)


@pytest.mark.parametrize("schedule", ["cosine", "constant", "linear", "wsd", "one-cycle", "exponential"])
@pytest.mark.parametrize(("steps", "warmup"), [(1, 0), (2, 1), (2, 2), (3, 10)])
def test_the_shortest_runs_have_rates_within_bounds(schedule, steps, warmup):
    assert all(0 < rate <= 0.0100001 for rate in rates(steps, schedule=schedule, warmup_steps=warmup, min_lr=1e-4))


def test_a_curriculum_grows_the_sequences_and_counts_their_tokens():
    train = {"seq_len": 40, "global_batch": 2, "curriculum": {"steps": 4, "start": 8}, "steps": None, "tokens": 241}
    run = tiny(train=train, cp=2)
    assert [run.seq_len_at(step) for step in range(1, 7)] == [8, 16, 24, 32, 40, 40]
    assert [run.tokens_after(step) for step in range(1, 7)] == [16, 48, 96, 160, 240, 320]
    assert (run.steps, tiny(train=train | {"tokens": 49}).steps) == (6, 3)
    assert [seen.loads[0].sum() for seen in check_matches_reference(run)] == [32, 64, 96]
