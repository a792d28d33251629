"""Runs of random models in random layouts, with every knob that bears on time or memory."""

import random

from shardwise.config.load import make_run
from shardwise.errors import InputError
from shardwise.program.lower import rank_stages


def random_run(seed, cluster=None):
    """Of sizes that GPUs train, and with forced balanced routing."""
    draw = random.Random(seed)
    while True:
        try:
            run = make_run(_table(draw, cluster or draw.choice(["h100", "h100", "a100", "v100"])))
            rank_stages(run)
            return run
        except InputError:
            continue


def _table(draw, cluster):
    def sometimes(chance, **keys):
        return keys if draw.random() < chance else {}

    pick, hidden, moe = draw.choice, draw.choice([512, 1024, 2048]), draw.random() < 0.75
    model = {"layers": draw.randint(2, 5), "hidden": hidden, "heads": 8, "kv_heads": pick([1, 2, 8])}
    model |= {"head_dim": pick([64, 128]), "ffn": pick([2, 4]) * hidden, "vocab": pick([1000, 8191, 50_257])}
    model |= {"qk_norm": pick(["none", "head", "whole"]), "activation": pick(["swiglu", "swiglu", "gelu"])}
    model |= {"experts": pick([4, 8, 16]) * moe, "expert_ffn": pick([256, 1024]), "top_k": pick([1, 2, 4])}
    model |= sometimes(0.25, kv_rank=128, q_rank=pick([0, 192]), kv_heads=8, qk_norm="none", head_dim=96, value_dim=64)
    model |= {"rope": {"width": 32}} if "kv_rank" in model else sometimes(0.15, learned_positions=4096)
    model |= sometimes(0.3, shared_ffn=512, shared_gate=pick(["none", "sigmoid", "residual"]))
    model |= sometimes(0.2, dense_layers=[0]) | sometimes(0.2, mtp_layers=1) | sometimes(0.3, tie_embeddings=True)
    model |= sometimes(0.15, window=pick([256, 1500])) | sometimes(0.15, norm="layer", mlp_bias=True, qkv_bias=True)
    model |= sometimes(0.1, dropout=0.1, embed_dropout=0.1, attention_dropout=pick([0.0, 0.1]))
    model |= sometimes(0.1, residual_scale=0.5, logit_scale=0.5, embed_scale=2.0) | sometimes(0.1, qkv_limit=8.0)
    model |= sometimes(0.1, activation="swiglu", swiglu_limit=7.0)
    routing = {"force": "balanced", "score": pick(["softmax", "sigmoid"]), "aux_loss": pick([0.0, 0.01])}
    routing |= sometimes(0.2, z_loss=0.001) | sometimes(0.1, jitter=0.01) | sometimes(0.1, capacity_factor=1.25)
    routing |= sometimes(0.2, aux_over=pick(["micro-batch", "global"]))
    layout = {
        "dp": pick([1, 2, 4, 64]),
        "tp": pick([1, 1, 2, 4]),
        "cp": pick([1, 1, 1, 2, 4]),
        "pp": pick([1, 1, 2, 3]),
    }
    layout |= {
        "ep": pick([1, 2, 4]),
        "etp": pick([1, 1, 2]),
        "zero": draw.randrange(4),
        "offload": draw.random() < 0.15,
    }
    layout |= {"recompute": pick(["none", "none", "selective", "full"]), "overlap": draw.random() < 0.3, "chunks": 2}
    layout |= {"schedule": pick(["1f1b", "gpipe", "interleaved", "zero-bubble", "dualpipe-v"])}
    size, sixteen = pick([1, 2]), "fp16" if cluster == "v100" else "bf16"
    train = {"seq_len": pick([512, 2048, 4096]), "micro_batch": size, "precision": pick([sixteen] * 3 + ["fp32"])}
    train |= {"global_batch": layout["dp"] * size * draw.randint(1, 4)} | sometimes(0.15, master_weights="16-bit")
    optimizer = sometimes(0.15, name="muon") | sometimes(0.1, freeze=["layers.0.*", "embed"])
    tables = {"model": model, "routing": routing, "layout": layout, "train": train, "optimizer": optimizer}
    data, documents = sometimes(0.2, document_masks=True), sometimes(0.7, document_length=pick([100, 700, 3000]))
    return tables | {"data": data, "cluster": {"name": cluster} | documents}
