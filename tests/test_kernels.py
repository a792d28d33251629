"""The paths that a GPU takes, as far as a CPU can run them, and those that only long inputs reach."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from rig import check_matches_reference, distance, name_of, set_weights, steer, tiny

from shardwise.kernels import attention, loss, private, products
from shardwise.model import ring


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("layout", [{}, {"dp": 2, "ep": 2, "schedule": "zero-bubble"}], ids=name_of)
def test_experts_as_one_grouped_product(layout, precision):
    def grouped_and_then_with_idle_experts(trainer, step):
        products.groups_well = lambda *shapes: True
        if step == 2:
            set_weights(trainer, lambda weights: steer(weights, lambda layer: (0, 1)))

    run = tiny(train={"precision": precision, "micro_batch": 2}, **layout)
    check_matches_reference(run, steps=2, before_step=grouped_and_then_with_idle_experts)


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "ep": 2, "schedule": "zero-bubble"}], ids=name_of)
def test_training_with_our_own_product_at_ragged_sizes(layout):
    def always(trainer, step):
        products.mkl_is_slow = lambda: True

    model = {"layers": 1, "hidden": 72, "head_dim": 40, "expert_ffn": 70, "vocab": 201}
    check_matches_reference(
        tiny(model=model, train={"seq_len": 50, "micro_batch": 4}, **layout), steps=1, before_step=always
    )


def test_the_collectives_that_nccl_gets():
    def natively(trainer, step):
        groups = trainer.mesh._groups
        groups.update({name: replace(group, by_messages=False, mailbox=None) for name, group in groups.items()})
        for bucket in trainer.store.buckets:
            bucket.replicas = replace(bucket.replicas, by_messages=False, mailbox=None)

    for zero in (1, 3):
        check_matches_reference(tiny(dp=2, tp=2, zero=zero), steps=2, before_step=natively)


@pytest.mark.parametrize("flash", [True, False])
def test_ring_attention_and_the_head_in_several_tiles(flash):
    def small_tiles(trainer, step):
        ring.TILE, loss.CHUNK_ROWS["cpu"] = 3, 50
        attention.has_flash = ring.has_flash = lambda q, masked: flash

    check_matches_reference(tiny(cp=2, tp=2, model={"window": [0, 1, 6, 11]}), steps=1, before_step=small_tiles)


@pytest.mark.parametrize("length", [7, 128, 200])
def test_causal_attention_equals_pytorchs(length):
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, length, 8, requires_grad=True) for heads in (4, 2, 2)]
    ours = attention.causal_attention(*inputs, scale=0.3)
    theirs = F.scaled_dot_product_attention(*inputs, is_causal=True, scale=0.3, enable_gqa=True)
    seed = torch.randn_like(ours)
    results = ([out, *torch.autograd.grad(out, inputs, seed)] for out in (ours, theirs))
    assert all(distance(a, b) < 1e-6 for a, b in zip(*results, strict=True))


def test_the_gpu_flash_kernels_accept_our_arguments():
    q, k = (torch.empty(2, heads, 16, 8, device="meta", dtype=torch.bfloat16) for heads in (4, 2))
    out, lse = private.flash_forward(q, k, k, True, None, 0.5)
    assert [grad.shape for grad in private.flash_backward(out, q, k, k, out, lse, True, None, 0.5)] == [
        q.shape,
        k.shape,
        k.shape,
    ]
