"""Every knob of the model, the router and the optimizer, under every kind of parallelism, against one plain process."""

import numpy as np
import pytest
import torch
from rig import check_matches_reference, dataset_of, name_of, tiny, with_trainers

from shardwise.config.load import merge
from shardwise.data.dataset import Dataset
from shardwise.errors import InputError
from shardwise.kernels.noise import key_of, uniform
from shardwise.model import ring

LATENT = {"kv_heads": 4, "qk_norm": "none", "kv_rank": 12, "head_dim": 12, "rope": {"width": 4, "interleaved": True}}
BIASES = {"qkv_bias": True, "out_bias": True, "mlp_bias": True}
DROPOUT = {"dropout": 0.2, "embed_dropout": 0.1, "attention_dropout": 0.3}
# Each is many knobs at once, since a fault in one is not hidden by another.
KNOBS = {
    "deepseek": {
        "model": LATENT | {"q_rank": 20, "value_dim": 8, "experts": 8, "shared_ffn": 20, "mtp_layers": 2},
        "routing": {"score": "sigmoid", "groups": 4, "top_groups": 2, "scale": 2.5, "bias_rate": 0.02, "z_loss": 0.01},
        "optimizer": {"name": "muon"},
    },
    "pr-moe": {
        "model": BIASES
        | DROPOUT
        | {"norm": "layer", "activation": "gelu-tanh", "learned_positions": 20, "tie_embeddings": True}
        | {"experts": [0, 2, 4], "shared_ffn": 48, "shared_gate": "residual", "top_k": 1},
        "routing": {"normalize": False, "capacity_factor": 1.0, "min_capacity": 1, "drop": "random", "jitter": 0.1}
        | {"aux_over": "micro-batch"},
    },
    "clamped": {
        "model": BIASES
        | {"qk_norm": "whole", "qkv_limit": 1.0, "swiglu_limit": 0.5, "shared_ffn": 20, "shared_gate": "sigmoid"}
        | {"residual_scale": 0.5, "embed_scale": 3.0, "logit_scale": 0.5, "frozen_token": 3, "value_dim": 12}
        | {"rope": {"width": 4, "scaling": "yarn", "factor": 4.0}, "kv_heads": 1, "window": 5},
        "routing": {"score_after_top_k": True, "noise": 1.0, "capacity_factor": 0.8, "min_capacity": 1, "drop": "score"}
        | {"aux_over": "global"},
        "optimizer": {"name": "muon", "freeze": ["*.router", "*.experts.1.*", "layers.0.q*", "embed"]},
        "train": {"curriculum": {"steps": 1, "start": 8}},
    },
    "forced": {
        "model": LATENT | {"mtp_layers": 1, "tie_embeddings": True, "activation": "gelu"},
        "routing": {"force": "skewed", "skew": 0.5, "capacity_factor": 1.0, "min_capacity": 1, "drop": "choice"},
    },
}
LAYOUTS = [
    {},
    {"tp": 2, "cp": 2, "ep": 2, "etp": 2, "recompute": "full"},
    {"dp": 2, "pp": 2, "ep": 2, "zero": 3, "schedule": "zero-bubble", "recompute": "selective", "offload": True},
    {"tp": 2, "pp": 2, "ep": 2, "zero": 2, "schedule": "dualpipe-v", "overlap": True},
    {"tp": 2, "dp": 3, "etp": 3, "zero": 1, "train": {"global_batch": 6}},
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=name_of)
@pytest.mark.parametrize("knobs", KNOBS)
def test_knobs_match_one_process(knobs, layout):
    def small_tiles(trainer, step):
        ring.TILE = 6

    run = tiny(**merge(merge({"model": {"layers": 3}}, KNOBS[knobs]), layout))
    check_matches_reference(run, steps=2, before_step=small_tiles)


@pytest.mark.parametrize("knobs", KNOBS)
def test_knobs_work_in_sixteen_bits(knobs):
    smooth = {"qkv_limit": 0.0, "swiglu_limit": 0.0}  # at a clamp's edge, one rounding switches a gradient on or off
    tables = merge(KNOBS[knobs], {"model": {"layers": 3} | smooth, "train": {"precision": "fp16"}})
    check_matches_reference(tiny(**tables, tp=2, ep=2), steps=1)


@pytest.mark.parametrize("layout", [{}, {"cp": 2}, {"cp": 2, "tp": 2}], ids=name_of)
@pytest.mark.parametrize("model", [{}, {"learned_positions": 16}], ids=name_of)
def test_packed_documents_have_the_losses_that_they_have_alone(model, layout):
    tokens = np.random.default_rng(0).integers(101, size=17)

    def loss_of(run, ids, labelled, starts=None):
        samples = dataset_of(run, ids, labelled).step(1, range(1))._replace(starts=starts)
        return with_trainers(run, lambda trainer: trainer.evaluate([samples]))[0]

    packed = tiny(model=model, train={"global_batch": 1}, **layout)
    second = np.arange(17) > 6
    alone = loss_of(tiny(model=model, train={"global_batch": 1, "seq_len": 10}), tokens[6:], True)
    assert loss_of(packed, tokens, second, np.array([[0] * 6 + [6] * 10])) == pytest.approx(alone, rel=1e-6)
    assert loss_of(packed, tokens, second) != pytest.approx(alone, rel=1e-3)


def test_noise_and_dropout_leave_evaluation_alone():
    def losses(trainer):
        samples = Dataset.random(trainer.run, 1).step(1, trainer.rows)
        return [trainer.evaluate([samples]), trainer.evaluate([samples]), trainer.step(1, samples)["loss"].item()]

    ((plain, _, _),) = with_trainers(tiny(), losses)
    for tables in ({"routing": {"noise": 1.0}}, {"routing": {"jitter": 0.5}}, *({"model": {k: 0.3}} for k in DROPOUT)):
        ((first, second, training),) = with_trainers(tiny(**tables), losses)
        assert first == second == plain != pytest.approx(training, rel=1e-5)


def test_noise_is_uniform_and_unrelated_between_places_steps_and_names():
    first, *others = (
        uniform(key_of(0, *key), torch.arange(1000), range(1000)) for key in ((1, "a"), (2, "a"), (1, "b"))
    )
    assert 0 < first.min() < first.max() < 1
    assert (torch.histc(first, 100, 0, 1) - 10_000).abs().max() < 450  # 4.5 standard deviations
    for other in (*others, first.roll(1, 0), first.roll(1, 1), first.T):
        assert torch.corrcoef(torch.stack([first.flatten(), other.flatten()]))[0, 1].abs() < 0.005
    assert torch.corrcoef(first).fill_diagonal_(0).abs().max() < 0.2


@pytest.mark.parametrize(
    ("tables", "advice"),
    [
        ({"routing": {"groups": 3}}, "use 1, 2 or 4"),
        ({"routing": {"groups": 4}}, "use 2 to 4"),
        ({"routing": {"force": "skewed", "skew": 2.0}}, "at most 1"),
        ({"model": {"kv_rank": 8}}, "model.kv_heads = 4"),
        ({"model": LATENT | {"rope": {}}}, "model.rope.width"),
        ({"model": {"learned_positions": 8}}, "8 learned positions"),
        ({"model": {"shared_gate": "residual"}}, "model.shared_ffn = 48"),
        ({"optimizer": {"freeze": "router"}}, "layers.0.router"),
        ({"optimizer": {"freeze": "*"}}, "nothing to train"),
        ({"train": {"curriculum": {"steps": 5, "multiple": 2}}, "cp": 2}, "use 4"),
        ({"train": {"curriculum": {"start": 4}}}, "train.curriculum.steps"),
    ],
)
def test_knobs_that_do_not_fit_are_refused_with_what_would(tables, advice):
    with pytest.raises(InputError, match=advice):
        tiny(**tables)
