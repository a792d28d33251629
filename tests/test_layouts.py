"""Every parallel feature, with every other, against one plain process."""

import math
import random
from itertools import combinations, product

import pytest
import torch
from random_runs import random_tiny_run
from rig import check_matches_reference, name_of, tiny

from shardwise.config.load import changed
from shardwise.model import ring
from shardwise.program.lower import schedule_of, slots_of
from shardwise.program.schedules import SCHEDULES
from shardwise.program.timeline import paired_share

FEATURES = {
    "dp": (1, 2),
    "tp": (1, 2),
    "cp": (1, 2),
    "pipeline": (None, *SCHEDULES),
    "ep": (1, 2),
    "etp": (1, 2),
    "zero": (0, 1, 2, 3),
    "offload": (False, True),
    "recompute": ("none", "selective", "full"),
    "overlap": (False, True),
    "tied": (False, True),
}


def pairs_in(choice):
    """A feature that has nothing to work on in a layout is not tested by it."""
    stage = choice["dp"] * choice["cp"] * choice["tp"]
    idle = {"zero"} if stage == 1 else set()
    idle |= {"overlap"} if choice["overlap"] and choice["ep"] * choice["etp"] == 1 else set()
    return set(combinations([item for item in choice.items() if item[0] not in idle], 2))


def covering_layouts():
    """Few layouts of up to 8 ranks, among which each value of a feature meets each value of every other."""
    every = (dict(zip(FEATURES, values, strict=True)) for values in product(*FEATURES.values()))
    possible = [
        each
        for each in every
        if (stage := math.prod(each[key] for key in ("dp", "cp", "tp"))) % (each["ep"] * each["etp"]) == 0
        and stage * (2 if each["pipeline"] else 1) <= 8
    ]
    uncovered = set(combinations([(name, value) for name, values in FEATURES.items() for value in values], 2))
    uncovered = {pair for pair in uncovered if pair[0][0] != pair[1][0]}
    draw, chosen = random.Random(0), []
    while uncovered:
        wanted = min(uncovered, key=str)
        candidates = [each for each in possible if all(each[name] == value for name, value in wanted)]
        best = max(draw.choices(candidates, k=200), key=lambda each: len(pairs_in(each) & uncovered))
        assert pairs_in(best) & uncovered
        uncovered -= pairs_in(best)
        chosen.append(best)
    return chosen


@pytest.mark.parametrize("choice", covering_layouts(), ids=name_of)
def test_each_pair_of_features_matches_one_process(choice):
    layout = dict(choice)
    schedule, tied = layout.pop("pipeline"), layout.pop("tied")
    if schedule:
        layout |= {"pp": 2, "schedule": schedule, "chunks": 2}
    model = {"layers": 4 if schedule == "interleaved" else 3, "tie_embeddings": tied, "dense_layers": [1]}
    train = {"micro_batch": 1, "global_batch": layout["dp"] * (4 if schedule else 3)}
    check_matches_reference(tiny(model=model, train=train, **layout), steps=2)


@pytest.mark.parametrize("seed", range(12))
def test_random_hybrids_in_random_layouts_match_one_process(seed):
    check_matches_reference(random_tiny_run(seed), steps=2)


@pytest.mark.parametrize("zero", [0, 1])
@pytest.mark.parametrize("layout", [{}, {"dp": 2}, {"dp": 2, "ep": 2}, {"dp": 4, "ep": 2}], ids=name_of)
def test_data_and_expert_parallelism_match_one_process(layout, zero):
    check_matches_reference(tiny(zero=zero, model={"layers": 2}, routing={"z_loss": 0.01}, **layout))


@pytest.mark.parametrize(
    "extras", [{}, {"zero": 3, "schedule": "dualpipe-v", "overlap": True, "recompute": "full"}], ids=name_of
)
def test_all_four_axes_with_experts_on_sixteen_ranks(extras):
    run = tiny(dp=2, tp=2, pp=2, cp=2, ep=4, model={"tie_embeddings": True}, **extras)
    assert run.layout.ranks == 16
    check_matches_reference(run, steps=2)


@pytest.mark.parametrize(
    "layout",
    [
        {"dp": 3, "zero": 3, "train": {"global_batch": 6}},
        {"cp": 4, "ep": 4},
        {"tp": 3, "etp": 3, "model": {"heads": 6, "kv_heads": 3, "head_dim": 8, "ffn": 50, "expert_ffn": 25}}
        | {"train": {"seq_len": 18}},
        {"pp": 4, "schedule": "dualpipe-v", "model": {"layers": 6}, "train": {"global_batch": 3}},
        {"pp": 3, "schedule": "interleaved", "chunks": 2, "model": {"layers": 6}, "train": {"global_batch": 4}},
        {"pp": 4, "schedule": "zero-bubble", "zero": 2, "dp": 2, "ep": 2},
        {"dp": 2, "ep": 2, "model": {"experts": [2, 0, 4, 8]}},
        {"cp": 2, "tp": 2, "model": {"window": [3, 0, 7, 16]}},
    ],
    ids=name_of,
)
def test_sizes_that_are_odd_or_uneven_match_one_process(layout):
    check_matches_reference(tiny(**layout), steps=2)


@pytest.mark.parametrize(
    "layout", [{}, {"pp": 2, "schedule": "dualpipe-v"}, {"pp": 2, "schedule": "interleaved", "chunks": 2}], ids=name_of
)
def test_passes_that_are_mostly_woven_together_match_one_process(layout):
    run = tiny(dp=2, ep=2, overlap=True, train={"global_batch": 16, "micro_batch": 1}, **layout)
    assert paired_share(slots_of(run, schedule_of(run))) > 0.5
    check_matches_reference(run, steps=1)


def test_forty_five_layers_train_on_four_stages():
    run = tiny(pp=4, model={"layers": 45, "dense_layers": [0, 1, 2], "init_std": 0.03}, train={"global_batch": 4})
    check_matches_reference(run, steps=1)


@pytest.mark.parametrize(
    "layout", [{"pp": 2}, {"pp": 3}, {"pp": 2, "schedule": "interleaved", "chunks": 2}], ids=name_of
)
def test_no_layer_is_lost_when_stages_do_not_divide_them(layout):
    layers = 7 if "chunks" in layout else 5
    seen = check_matches_reference(tiny(model={"layers": layers}, **layout), steps=1)
    assert {name.split(".")[1] for name in seen[0].grads.tensors if "." in name} == set(map(str, range(layers)))


@pytest.mark.parametrize(("stages", "dense"), [([0, 4], []), ([1, 3], [0]), ([4, 0], [])])
def test_a_stage_may_have_no_layer_or_no_experts(stages, dense):
    check_matches_reference(tiny(pp=2, dp=2, ep=2, stages=stages, model={"dense_layers": dense}), steps=2)


@pytest.mark.parametrize("zero", [0, 3])
def test_more_tensor_ranks_than_kv_heads(zero):
    check_matches_reference(tiny(tp=4, dp=2, zero=zero, model={"layers": 2}), steps=2)


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("offload", [False, True])
def test_offload_loses_no_micro_batch(offload, accumulation):
    run = tiny(dp=2, zero=2, offload=offload, train={"micro_batch": 4 // accumulation}, optimizer={"clip": 0.01})
    check_matches_reference(run)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 2, "cp": 2, "ep": 2, "etp": 2, "recompute": "full"},
        {"pp": 2, "dp": 2, "zero": 3, "offload": True, "schedule": "zero-bubble"},
    ],
    ids=name_of,
)
@pytest.mark.parametrize("master_weights", ["fp32", "16-bit"])
def test_sixteen_bit_layouts_match_one_process(precision, layout, master_weights):
    train = {"precision": precision, "master_weights": master_weights}
    check_matches_reference(tiny(model={"layers": 2}, train=train, **layout), steps=2)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    "extras",
    [
        {},
        {"offload": True, "recompute": "full"},
        {"model": {"window": 11}, "data": {"document_masks": True}},
        {
            "model": {
                "kv_rank": 16,
                "kv_heads": 4,
                "head_dim": 24,
                "value_dim": 16,
                "rope": {"width": 8},
                "qk_norm": "none",
            }
        },
        {"optimizer": {"name": "muon", "muon_precision": "fp32"}},
    ],
    ids=name_of,
)
def test_one_gpu_matches_the_cpu_reference(precision, extras):
    def small_tiles(trainer, step):
        ring.TILE = 4  # for fp32, whose masks have no fused kernel

    check_matches_reference(tiny(train={"device": "cuda", "precision": precision}, **extras), before_step=small_tiles)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_hybrids_on_one_gpu_match_the_cpu_reference(seed):
    alone = dict.fromkeys(("dp", "tp", "cp", "pp", "ep", "etp"), 1)
    check_matches_reference(changed(random_tiny_run(seed, "cuda"), {"layout": alone}), steps=2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout",
    [
        {"dp": 2, "ep": 2, "zero": 3},
        {"tp": 2, "etp": 2},
        {"cp": 2},
        {"cp": 2, "data": {"document_masks": True}},
        {"pp": 2},
    ],
    ids=name_of,
)
def test_two_gpus_match_the_cpu_reference(layout):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check_matches_reference(tiny(train={"device": "cuda"}, **layout))
