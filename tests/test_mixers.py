"""Recurrent mixers, sparse attention, sinks, and the forms of a block, against the plain reference in many layouts."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hub_models import CASES, run_of, saved_model
from rig import check_matches_reference, distance, name_of, tiny
from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from shardwise.config.kernels import SCAN_LIBRARIES
from shardwise.config.load import changed
from shardwise.errors import InputError
from shardwise.kernels.mixers import scan_libraries
from shardwise.kernels.mixers.sparse_attention import SparseAttention, select
from shardwise.launcher.kernel_check.cases import CASES as CASES_OF_KERNELS
from shardwise.launcher.kernel_check.request import sizes_of
from shardwise.program.actions import AllToAll, Backward, Forward, Wait
from shardwise.program.lower import lower, rank_stages

# With the usual epsilon, the norm after a recurrence magnifies rounding, and the limits would have to widen.
CALM = {"norm_eps": 0.01}
HYBRID = CALM | {"mixer": ["deltanet", "kda", "mamba", "attention"], "attention_gate": True, "norm": "rms+1"}
HYBRID |= {
    "deltanet": {"key_heads": 2, "key_dim": 6, "value_dim": 10},
    "mamba": {"groups": 2, "state": 5, "bias": True},
}
SPARSE = {"mixer": ["sparse", "sparse-shared", "sparse", "attention"], "indexer": {"top_k": 5, "heads": 3}}
LATENT = {
    "kv_rank": 12,
    "q_rank": 20,
    "kv_heads": 4,
    "head_dim": 12,
    "qk_norm": "none",
    "rope": {"width": 4, "interleaved": True},
}
SINKS = {"attention_sinks": True, "window": [5, 0, 5, 0], "activation": "gpt-oss", "swiglu_limit": 1.0}
SINKS |= {"mlp_bias": True, "router_bias": True, "rope": {"query_scale": 0.3, "original_length": 4}}
HALVES = CALM | {"mixer": ["mamba", "none", "attention", "none"], "no_mlp_layers": [0, 2], "dense_layers": [3]}
HALVES |= {"activation": "relu2", "expert_latent": 12, "expert_latent_norm": True, "rope": {"enabled": False}}
PARALLEL = {"block": "parallel", "dense_layers": [0], "activation": "swiglu-tanh", "swiglu_limit": 1.0}
SHORTCUT = {"block": "shortcut", "shared_ffn": 20, "shared_gate": "sigmoid", "dropout": 0.1, "mtp_layers": 1}
MODELS = {"hybrid": HYBRID, "sparse": SPARSE, "sparse-latent": SPARSE | LATENT | {"indexer_loss": 0, "mtp_layers": 1}}
MODELS |= {"sinks": SINKS, "halves": HALVES, "parallel": PARALLEL, "shortcut": SHORTCUT}
LAYOUTS = [
    {},
    {"tp": 2, "cp": 2, "ep": 2, "data": {"document_masks": True}, "recompute": "full"},
    {"dp": 2, "pp": 2, "ep": 2, "zero": 3, "schedule": "zero-bubble", "overlap": True},
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=name_of)
@pytest.mark.parametrize("model", MODELS)
def test_every_gradient_is_the_references(model, layout):
    check_matches_reference(tiny(model=MODELS[model], train={"global_batch": 4}, **layout), steps=2)


def kinds_in_flight(actions):
    """For each all-to-all, the kinds of segment that run between its start and the wait for it."""
    return [
        {
            each.kind
            for step in actions[at : actions.index(Wait(action), at)]
            if isinstance(step, Forward | Backward)
            for each in step.block.segments
        }
        for at, action in enumerate(actions)
        if isinstance(action, AllToAll)
    ]


@pytest.mark.parametrize(
    ("block", "hidden_by"),
    [
        ("sequential", [{"mlp"}, set(), set(), {"mlp"}]),
        *((block, [{"attend"}, {"mlp"}, {"mlp"}, {"attend"}]) for block in ("parallel", "shortcut")),
    ],
)
def test_a_forked_block_computes_while_its_tokens_travel(block, hidden_by):
    model = {"layers": 1, "block": block, "shared_ffn": 16}
    assert kinds_in_flight(lower(tiny(dp=2, ep=2, model=model, train={"micro_batch": 4})).actions[0]) == hidden_by


@pytest.mark.parametrize("spread", [0.01, 30])
def test_the_indexers_loss_is_accurate_near_zero_and_where_weights_underflow(spread):
    torch.manual_seed(0)
    q, k = torch.randn(1, 32, 1, 4) * spread, torch.randn(1, 32, 1, 4)
    index = torch.randn(1, 32, 1, 4), torch.randn(1, 32, 4), torch.randn(1, 32, 1) * spread
    _, loss = SparseAttention(select(*index, None, 32), 1.0)(q, k, k, *index, torch.ones(1, 32))

    q, k, index_q, index_k, weights = (each.double().view(32, -1) for each in (q, k, *index))
    scores = q @ k.T, (index_q @ index_k.T).relu() * weights / 2
    rows = [[each[row, : row + 1].log_softmax(0) for each in scores] for row in range(32)]
    expected = sum(
        torch.nn.functional.kl_div(guess, target, reduction="sum", log_target=True) for target, guess in rows
    )
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)


def test_no_stage_starts_between_an_indexer_and_the_layers_that_share_it():
    model = {"mixer": ["sparse", "sparse-shared", "sparse-shared", "sparse"]}
    assert [list(each.values()) for each in rank_stages(tiny(pp=2, model=model))] == [[range(-1, 3)], [range(3, 5)]]
    with pytest.raises(InputError, match="starts a stage at layer 2, between an indexer"):
        rank_stages(tiny(pp=2, stages=[2, 2], model=model))


def test_an_indexer_trains_unless_it_has_weights_or_is_frozen(tmp_path):
    saved_model(tmp_path, *CASES["deepseek-v3.2"])
    assert run_of(tmp_path).model.indexer_loss == 0
    assert changed(run_of(tmp_path), {"model": {"mixer": "attention"}}).optimizer.freeze == ()
    assert tiny(model=SPARSE, optimizer={"freeze": ["layers.*.indexer.*"]}).model.indexer_loss == 0
    (tmp_path / "model.safetensors").unlink()
    assert run_of(tmp_path).model.indexer_loss > 0
    assert run_of(tmp_path).optimizer.freeze == ()


def libraries_from_transformers():
    """transformers has a PyTorch form of each GPU kernel, with the same arguments."""

    def delta_rule(theirs, q, k, v, scale, **named):
        return theirs(q * scale * q.shape[-1] ** 0.5, k, v, **named)

    def mamba(x, dt, A, B, C, seq_idx, initial_states, **named):
        edges = [0, *([] if seq_idx is None else (seq_idx[0].diff().nonzero()[:, 0] + 1).tolist()), x.shape[1]]
        outs = []
        for at in map(slice, edges, edges[1:]):
            before = initial_states * (at.start == 0)  # its first document always goes on from the state
            out, last = nemotron.mamba2_chunk_scan(
                x[:, at], dt[:, at], A, B[:, at], C[:, at], initial_states=before, **named
            )
            outs.append(out)
        return torch.cat(outs, 1), last

    return SimpleNamespace(
        chunk_gated_delta_rule=partial(delta_rule, qwen.torch_recurrent_gated_delta_rule),
        chunk_kda=partial(delta_rule, kimi.recurrent_kimi_delta_attention),
        mamba_chunk_scan_combined=mamba,
    )


@pytest.mark.parametrize("starts", [[0], [0, 5, 21], [0, 16]], ids=str)
@pytest.mark.parametrize("mixer", SCAN_LIBRARIES)
def test_a_librarys_kernel_is_called_so_that_it_gives_our_result(mixer, starts, monkeypatch):
    monkeypatch.setattr(scan_libraries, "import_module", lambda name: libraries_from_transformers())
    torch.manual_seed(0)
    *_, case = CASES_OF_KERNELS[mixer](torch.randn, **sizes_of(mixer, tiny(model=HYBRID | {"mixer": mixer})))
    tensors, _, _, d_out = case.args
    place = torch.tensor([[at - max(each for each in starts if each <= at) for at in range(d_out.shape[1])]])
    ours, theirs = (case.func(tensors, 16, place, d_out, kernel) for kernel in ("plain", SCAN_LIBRARIES[mixer]))
    assert max(map(distance, theirs, ours)) < 1e-5
