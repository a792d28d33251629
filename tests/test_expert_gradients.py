"""Expert parallelism must not change the scale of a gradient, the norm, or who learns what."""

from itertools import combinations

import numpy as np
import pytest
import torch
from rig import check_matches_reference, dataset_of, distance, name_of, set_weights, steer, tiny, watch, with_trainers

from shardwise.data.dataset import Dataset
from shardwise.verify.observe import observe_step

EXPERT = "layers.1.experts.3.down"


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("zero", [0, 1, 2, 3])
@pytest.mark.parametrize("ep", [1, 2, 4])
def test_expert_gradients_keep_their_scale(ep, zero, precision):
    check_matches_reference(tiny(dp=4, ep=ep, zero=zero, model={"layers": 2}, train={"precision": precision}), steps=1)


def test_a_plain_gradient_step_moves_an_expert_as_far_as_in_one_process():
    # With no momentum and a huge epsilon, Adam is gradient descent at the rate lr / eps.
    descent = {"betas": [0, 0], "eps": 1e6, "lr": 1e6, "weight_decay": 0, "clip": 0}
    alone, spread = (
        check_matches_reference(tiny(optimizer=descent, **each), steps=1)[0] for each in ({}, {"dp": 2, "ep": 2})
    )
    moved = spread.after.tensors[EXPERT] - spread.before.tensors[EXPERT]
    assert distance(moved, -alone.grads.tensors[EXPERT]) < 1e-4


def test_tensor_ranks_send_each_token_to_its_experts_once():
    run = tiny(tp=2, ep=2)

    def assignments(trainer):
        routes = []
        watch(trainer, on_route=lambda layer, batch: routes.append(batch.routes[layer]))
        trainer.step(1, Dataset.random(run, 1).step(1, trainer.rows))
        return sum(route.assignments.total for route in routes)

    assert sum(with_trainers(run, assignments)) == run.tokens_per_step * run.model.top_k * run.model.layers
    check_matches_reference(run)


def test_layers_below_the_experts_get_the_gradient_of_all_of_them():
    alone, spread = (check_matches_reference(tiny(**each), steps=2) for each in ({}, {"dp": 2, "ep": 2}))
    assert distance(spread[0].grads.tensors["embed"], alone[0].grads.tensors["embed"]) < 1e-5
    assert all(grad.isfinite().all() for grad in spread[1].grads.tensors.values())


def test_different_experts_are_not_averaged_as_replicas():
    last = check_matches_reference(tiny(dp=2, ep=2))[-1]
    for tensors in (last.after.tensors, last.grads.tensors):
        for one, other in combinations(range(4), 2):
            assert distance(*(tensors[f"layers.0.experts.{each}.up"] for each in (one, other))) > 0.5


def _update_with_planted_gradients(run, planted):
    """The norm, and Adam's first moment of the final norm's weight, on each rank."""

    def on_rank(trainer):
        for shard, grad in trainer.store.shards(lambda bucket: bucket.own_grads):
            grad.fill_(planted.get(shard.name, 0) / np.prod(shard.whole) ** 0.5)
        norm = trainer.updater.step(lr=0).item()
        means = trainer.store.shards(lambda bucket: trainer.updater.optimizers[bucket].mean)
        return norm, [mean.flatten()[0].item() for shard, mean in means if shard.name == "norm"]

    return with_trainers(run, on_rank)


@pytest.mark.parametrize("zero", [0, 1])
def test_the_norm_adds_the_squares_of_experts_on_different_ranks(zero):
    planted = {"layers.0.experts.0.up": 3, "layers.0.experts.1.up": 4}
    results = _update_with_planted_gradients(tiny(dp=2, ep=2, zero=zero, model={"experts": 2}), planted)
    assert [norm for norm, _ in results] == pytest.approx([5, 5])


def test_every_rank_clips_by_the_same_coefficient():
    run = tiny(dp=2, ep=2, zero=0, optimizer={"clip": 1e-3})
    first, second = _update_with_planted_gradients(run, {"norm": 1, "layers.0.experts.3.up": 100})
    assert first == second
    assert first[1] == pytest.approx([0.1 * 32**-0.5 * 1e-3 / (1 + 100**2) ** 0.5])

    def enlarge(trainer, step):
        set_weights(trainer, lambda weights: weights["layers.3.experts.3.down"].mul_(30))

    check_matches_reference(run, before_step=enlarge)


@pytest.mark.parametrize("experts", [{"ep": 2}, {"ep": 2, "etp": 2, "dp": 2}, {}], ids=name_of)
def test_the_norm_counts_each_expert_once_under_tensor_parallelism(experts):
    check_matches_reference(tiny(tp=2, zero=0, **experts), steps=2)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("ep", [1, 2])
def test_routers_and_norms_stay_alike_on_tensor_ranks(ep, normalize):
    for seen in check_matches_reference(
        tiny(tp=2, ep=ep, zero=0, model={"layers": 2}, routing={"normalize": normalize})
    ):
        assert {"layers.0.router", "layers.0.q_norm", "layers.0.attn_norm"} <= seen.copies.tensors.keys()
        assert not seen.copies.unlike


def test_the_router_learns_from_the_language_model_loss():
    seen = check_matches_reference(tiny(dp=2, ep=2, routing={"aux_loss": 0}))
    assert seen[0].grads.tensors["layers.0.router"].norm() > 1e-3


@pytest.mark.parametrize("extras", [{}, {"zero": 3, "recompute": "full", "schedule": "zero-bubble"}], ids=name_of)
def test_a_rank_that_gets_no_tokens_keeps_step(extras):
    def all_to_the_first_rank(trainer, step):
        set_weights(trainer, lambda weights: steer(weights, lambda layer: (0, 1)))

    for seen in check_matches_reference(tiny(dp=2, ep=2, **extras), before_step=all_to_the_first_rank):
        assert all(chosen.max() == 1 for chosen, _ in seen.routes.values())


@pytest.mark.parametrize("zero", [2, 3])
def test_replicas_that_use_different_experts_still_reduce_them_all(zero):
    run = tiny(dp=2, zero=zero)
    tokens = np.random.default_rng(0).integers(50, size=(2, 64)) + np.array([[0], [50]])

    def by_token(weights):
        steer(weights, lambda layer: (0, 1))
        weights["embed"][50:, 0] = -1

    dataset = dataset_of(run, np.append(tokens, 0))
    seen = check_matches_reference(run, dataset=dataset, steps=2, before_step=lambda t, _: set_weights(t, by_token))
    assert seen[0].routes[0].chosen_BSK[:4].max() == 1
    assert seen[0].routes[0].chosen_BSK[4:].min() == 2


@pytest.mark.parametrize(
    "layout",
    [{}, {"dp": 2, "zero": 0}, {"dp": 4, "ep": 2}, {"dp": 2, "zero": 3}, {"tp": 2, "etp": 2, "pp": 2, "offload": True}],
    ids=name_of,
)
def test_an_idle_expert_still_decays_and_coasts(layout):
    def use_then_leave(trainer, step):
        set_weights(trainer, lambda weights: steer(weights, lambda layer: (2, 3) if step == 1 else (0, 1)))

    used, idle = check_matches_reference(tiny(**layout), steps=2, before_step=use_then_leave)
    assert used.grads.tensors[EXPERT].any()
    assert not idle.grads.tensors[EXPERT].any()
    assert (idle.after.tensors[EXPERT] - idle.before.tensors[EXPERT]).abs().mean() > 1e-4


def test_fresh_weights_differ_from_each_other_and_not_between_layouts():
    def first_weights(run):
        samples = lambda trainer: Dataset.random(run, 1).step(1, trainer.rows)  # noqa: E731
        return with_trainers(run, lambda trainer: observe_step(trainer, 1, samples(trainer)).before.tensors)[0]

    model = {"vocab": 5003}  # more than one generator's worth
    alone = first_weights(tiny(model=model))
    halves = [half.flatten()[:64] for weight in alone.values() if weight.ndim == 2 for half in weight.chunk(2)]
    assert len({tuple(half.tolist()) for half in halves}) == len(halves)
    assert len(alone["embed"].unique(dim=0)) == 5003
    assert alone["embed"].std().item() == pytest.approx(0.1, rel=0.02)
    assert not torch.equal(first_weights(tiny(model=model, seed=1))["embed"], alone["embed"])
    for layout in ({"dp": 4, "ep": 2}, {"tp": 2, "pp": 2, "dp": 2, "etp": 2, "zero": 3}):
        spread = first_weights(tiny(model=model, **layout))
        assert spread.keys() == alone.keys()
        assert all(torch.equal(spread[name], alone[name]) for name in alone)
