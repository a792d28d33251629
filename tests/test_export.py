"""`export`, `generate` and `eval`, against what `transformers` makes of the same model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hub_models import CASES, MULTIMODAL, model_class, run_of, saved_model
from rig import distance, succeed, tiny
from runs import are_identical, metrics, state, train, write_run
from safetensors.torch import load_file
from tiny_tokenizers import PROSE, save_tokenizer

from shardwise import families
from shardwise.cli.formats.model_folder import Origin, print_written
from shardwise.errors import InputError
from shardwise.interop.hf_export import to_hf_config

IDS = torch.randint(8, 101, (2, 17), generator=torch.Generator().manual_seed(0))


def load(folder, **options):
    model, report = model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


def fine_tune(source, overrides=""):
    Path("run.toml").write_text(f'out = "out"\nmodel.source = "{source}"\ndata.paths = "tokens.npy"\n')
    np.save("tokens.npy", np.random.default_rng(0).integers(101, size=2000))
    return train(f"train.seq_len=16 train.global_batch=4 train.steps=1 train.device=cpu {overrides}")


def our_loss(ids, *overrides):
    np.save("test.npy", ids.numpy())
    return json.loads(succeed("eval", "out", "data.validation.test=test.npy", "--json", *overrides))["val_loss/test"]


def their_loss(model, ids):
    return torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:]).item()


def our_greedy(model, prompt, count, *more):
    words = ",".join(map(str, prompt.tolist()))
    return json.loads(succeed("generate", model, "--ids", words, "-n", count, "--temperature", 0, "--json", *more))[
        "ids"
    ]


def their_greedy(model, prompt, count):
    mask = torch.ones_like(prompt[None])
    return model.generate(prompt[None], attention_mask=mask, max_new_tokens=count, do_sample=False)[
        0, len(prompt) :
    ].tolist()


def test_a_new_family_is_one_file(monkeypatch):
    theirs = saved_model("model", "ernie4_5", {"head_dim": 8, "use_bias": True}).eval()
    with pytest.raises(InputError, match="'ernie4_5' is not supported"):
        run_of("model")
    monkeypatch.setenv(families.FILES, "")  # so that it is put back
    families.register(Path(__file__).parents[1] / "examples/extending/family.py")
    fine_tune("model", "optimizer.lr=0 layout.tp=2")
    assert our_loss(IDS[0]) == pytest.approx(their_loss(theirs, IDS[0]), rel=1e-6)
    succeed("export", "out", "exported")
    assert type(exported := load("exported")) is type(theirs)
    assert distance(exported(IDS).logits, theirs(IDS).logits) < 1e-6

    with torch.device("meta"):
        published = type(theirs)(type(theirs.config)())  # its defaults are the 0.3B model's
    planned = json.loads(succeed("plan", "demo", "model.source=ernie-4.5-0.3b", "--json"))
    assert planned["parameters"] == published.num_parameters()


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_model_comes_back_whole_with_its_other_tensors_unchanged(family):
    theirs = saved_model("model", family, MULTIMODAL[family]).eval()
    Path("model/preprocessor_config.json").write_text("{}")
    assert "will pass unchanged" in fine_tune("model", "optimizer.lr=0")
    shutil.rmtree("model")
    succeed("export", "out", "exported")
    exported = load("exported")
    assert type(exported) is type(theirs)
    assert Path("exported/preprocessor_config.json").is_file()
    assert are_identical(exported.state_dict(), theirs.state_dict())
    assert distance(exported(IDS).logits, theirs(IDS).logits) < 1e-6
    assert our_greedy("exported", IDS[0, :9], 5) == their_greedy(theirs, IDS[0, :9], 5)


@pytest.mark.parametrize("case", CASES)
def test_each_family_comes_back_with_the_same_logits_and_writes_what_transformers_does(case):
    theirs = saved_model("model", *CASES[case]).eval()
    assert "left out" not in fine_tune("model", "optimizer.lr=0 layout.tp=2 layout.ep=2")
    shutil.rmtree("model")
    succeed("export", "out", "exported", "--shard-gb", 3e-5)
    assert len(list(Path("exported").glob("*.safetensors"))) > 1
    exported = load("exported")
    assert type(exported) is type(theirs)
    assert distance(exported(IDS).logits, theirs(IDS).logits) < 1e-6
    assert our_greedy("exported", IDS[0, :15], 6, "--ep", 2) == their_greedy(theirs, IDS[0, :15], 6)


@pytest.mark.parametrize(
    ("overrides", "architecture"),
    [
        ("", "Qwen3Moe"),
        ("model.experts=0 model.tie_embeddings=true model.rope.scaling=linear model.rope.factor=2", "Qwen3"),
        ("model.qk_norm=none model.mtp_layers=1", "Mixtral"),
        ("model.qk_norm=none model.qkv_bias=true", "Qwen2Moe"),
        ("model.experts=0 model.rope.width=4", "Glm4Moe"),
        ("model.experts=0 model.qk_norm=none model.hidden=30 model.head_dim=8", "Mistral"),
        ("model.experts=0 model.qk_norm=none model.kv_heads=4 model.kv_rank=8 model.rope.width=4", "DeepseekV3"),
        ("routing.score=sigmoid routing.bias_rate=0.05 model.shared_ffn=48 model.mtp_layers=1", "Glm4Moe"),
        ("routing.score=sigmoid model.shared_ffn=24 model.dense_layers=[0]", "Glm4Moe"),
    ],
)
def test_a_model_trained_from_nothing_finds_a_family(overrides, architecture):
    write_run()
    train(f"train.steps=3 optimizer.lr=0.01 layout.tp=2 layout.pp=2 layout.ep=2 {overrides}")
    assert "no tokenizer" in succeed("export", "out", "exported")
    exported = load("exported")
    assert type(exported).__name__ == f"{architecture}ForCausalLM"
    assert len(exported.lm_head.weight) == 101
    assert all(each.numel() for each in load_file("exported/model.safetensors").values())
    assert our_loss(IDS[0], "layout.cp=2") == pytest.approx(their_loss(exported, IDS[0]), rel=1e-6)
    assert our_greedy("out", IDS[0, :5], 8) == their_greedy(exported, IDS[0, :5], 8)


def test_the_expert_bias_survives_saving_resharding_export_and_import():
    saved_model("model", *CASES["deepseek-v3"])
    fine_tune("model", "routing.bias_rate=0.05 layout.dp=2 layout.ep=2 train.precision=bf16")
    fine_tune("model", "routing.bias_rate=0.05 layout.pp=2 train.precision=bf16 train.steps=2")
    name, trained = "model.layers.2.mlp.gate.e_score_correction_bias", state()["buffers", "layers.2.expert_bias"]
    moved = (trained - load_file("model/model.safetensors")[name]) / 0.05
    assert {round(each, 4) for each in moved.tolist()} <= {-2, -1, 0, 1, 2} and moved.abs().max() > 1.5
    succeed("export", "out", "exported")
    stored = load_file("exported/model.safetensors")
    assert (stored["lm_head.weight"].dtype, torch.equal(stored[name], trained)) == (torch.bfloat16, True)

    fine_tune("model", "routing.bias_rate=0.05 train.precision=bf16 train.steps=3")
    fine_tune("exported", "out=again train.precision=bf16 train.steps=3 optimizer.lr=0")
    assert metrics("again")[2]["moe"]["1"]["tokens"] == metrics()[2]["moe"]["1"]["tokens"]
    assert metrics("again")[2]["loss"] == metrics()[2]["loss"]


def test_the_tokenizer_and_its_chat_template_go_along():
    saved_model("model", "llama", {"vocab_size": 400})
    theirs = save_tokenizer("model")
    fine_tune("model")
    shutil.rmtree("model")
    succeed("export", "out", "exported")
    exported, chat = transformers.AutoTokenizer.from_pretrained("exported"), [{"role": "user", "content": "A class?"}]
    prompt = theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert exported.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] == prompt
    model = load("exported")
    assert model.generation_config.eos_token_id == [theirs.eos_token_id]
    written = json.loads(succeed("generate", "out", "--chat", "-p", "A class?", "-n", 6, "--temperature", 0, "--json"))
    assert written["text"] == theirs.decode(their_greedy(model, torch.tensor(prompt), 6))
    Path("notes.txt").write_text(PROSE[:2000])
    Path("tokens.npy").unlink()
    losses = [
        json.loads(
            succeed("eval", each, "data.validation.a=notes.txt", "train.seq_len=16", "train.global_batch=4", "--json")
        )
        for each in ("out", "exported")
    ]
    assert losses[0]["val_loss/a"] == losses[1]["val_loss/a"] < 10


def test_any_kept_step_is_exported_and_evaluated_as_in_training():
    write_run()
    train("train.steps=4 checkpoint.every=2 train.eval_every=2 data.holdout=0.1 layout.dp=2 layout.ep=2")
    assert json.loads(succeed("eval", "out", "--step", 2, "--json")) == {
        "step": 2,
        "val_loss": pytest.approx(metrics()[1]["val_loss"], rel=1e-6),
    }
    Path("empty").mkdir()
    succeed("export", "out", "empty", "--step", 2)
    assert torch.equal(load("empty").lm_head.weight, state(step=2)["weights", "head"])
    with pytest.raises(InputError, match="not an empty folder"):
        succeed("export", "out", "empty")
    with pytest.raises(InputError, match="use 2 or 4"):
        succeed("export", "out", "other", "--step", 3)


@pytest.mark.parametrize(
    "model", [{"experts": 0, "qk_norm": "none", "residual_scale": 0.5}, {"qk_norm": "whole", "head_dim": 16}], ids=str
)
def test_a_family_that_transformers_could_not_build_so_is_not_offered(model):
    with pytest.raises(InputError, match="no Hugging Face family"):
        to_hf_config(tiny(model=model), {})


@pytest.mark.parametrize("where", ["", "out=branch checkpoint.branch=out"])
def test_a_bias_that_stops_moving_stays(where):
    write_run()
    train("train.steps=3 routing.bias_rate=0.05")
    learnt = state()["buffers", "layers.1.expert_bias"]
    train(f"train.steps=4 routing.bias_rate=0 {where}")
    assert learnt.any() and torch.equal(state("branch" if where else "out")["buffers", "layers.1.expert_bias"], learnt)


def test_a_branch_drops_the_bias_only_when_told_to_and_can_then_be_exported():
    write_run()
    train("train.steps=3 routing.bias_rate=0.05")
    branch = "train.steps=1 routing.bias_rate=0 checkpoint.branch=out"
    assert "bias is dropped" in train(f"{branch} out=without routing.bias=false")
    assert "Qwen3Moe" in succeed("export", "without", "exported")
    succeed("train", "out/run.toml", *branch.split(), "out=with")
    assert state("with")["buffers", "layers.1.expert_bias"].any()


@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_grow_the_embedding_and_the_head(tied):
    theirs = saved_model("model", "llama", {"tie_word_embeddings": tied})
    said = fine_tune("model", "model.vocab=260 optimizer.lr=0 layout.tp=2 layout.dp=2 layout.zero=3")
    assert "159 added tokens" in said and "left out" not in said
    succeed("export", "out", "exported")
    theirs.resize_token_embeddings(260)  # around the mean, with a little noise
    grown = load("exported").state_dict()
    for name, tensor in theirs.state_dict().items():
        torch.testing.assert_close(grown[name], tensor, atol=1e-4, rtol=0)
    assert torch.equal(grown["lm_head.weight"][:101], theirs.lm_head.weight[:101])


def test_multi_token_prediction_is_exported_with_its_copies_and_named_when_a_run_leaves_it_out():
    write_run()
    train("train.steps=1 routing.score=sigmoid model.shared_ffn=24 model.layers=2 model.mtp_layers=1")
    succeed("export", "out", "exported")
    stored = load_file("exported/model.safetensors")
    assert torch.equal(stored["model.layers.2.embed_tokens.weight"], stored["model.embed_tokens.weight"])
    assert torch.equal(stored["model.layers.2.shared_head.head.weight"], stored["lm_head.weight"])
    assert "left out" not in fine_tune("exported", "out=whole model.mtp_layers=1")
    assert "of the source, in layer 2," in fine_tune("exported", "out=plain")
    assert "of the source, in layers 1 to 2," in fine_tune("exported", "out=cut model.layers=1")


def test_a_resume_keeps_its_tokenizer_when_the_source_has_gone():
    saved_model("model", "llama", {"vocab_size": 400})
    save_tokenizer("model")
    Path("notes.txt").write_text(PROSE[:2000])
    fine_tune("model", "data.paths=notes.txt")
    Path("shape").mkdir()
    Path("model/config.json").rename("shape/config.json")
    shutil.rmtree("model")
    with pytest.raises(AssertionError, match="another tokenizer than bytes"):
        fine_tune("shape", "data.paths=notes.txt train.steps=2")
    fine_tune("out/tokenizer", "data.paths=notes.txt train.steps=2")
    succeed("export", "out/checkpoints/step-000001", "exported")
    assert len(transformers.AutoTokenizer.from_pretrained("exported")) == 400


def test_generation_follows_the_models_settings_and_keeps_the_first_space():
    theirs = saved_model("model", "llama", {"vocab_size": 400}).eval()
    prompt = torch.tensor([5, 6, 7])
    theirs.generation_config.repetition_penalty = 3.0
    expected = their_greedy(theirs, prompt, 30)
    theirs.generation_config.eos_token_id = expected[20]
    theirs.save_pretrained("model")
    assert (
        our_greedy("model", prompt, 30) == expected[:20] != our_greedy("model", prompt, 20, "--repetition-penalty", 1)
    )
    tokenizer = save_tokenizer("model", "sentencepiece")
    for seed in range(6):
        written = json.loads(succeed("generate", "model", "-p", "the", "-n", 2, "--seed", seed, "--json"))
        assert tokenizer.decode(written["prompt_ids"]) + written["text"] == tokenizer.decode(
            written["prompt_ids"] + written["ids"]
        )


def test_a_model_that_no_family_has_is_warned_of_and_refused_with_the_reason():
    write_run()
    assert "model.swiglu_limit = 7" in train("train.steps=1 model.swiglu_limit=7")
    with pytest.raises(InputError, match=r"the nearest, qwen3_moe, cannot have model.swiglu_limit = 7"):
        succeed("export", "out", "exported")
    assert not list(Path().glob("*exported*"))


def test_sampling_follows_the_seed_and_stops_at_the_end_token():
    theirs = saved_model("model", *CASES["gpt2"])

    def sampled(*options):
        return json.loads(succeed("generate", "model", "--ids", "5,6", "--json", *options))["ids"]

    first = sampled("--seed", 1)
    assert len(first) == 39  # the 40 learned positions are full
    assert first == sampled("--seed", 1) != sampled("--seed", 2)
    greedy = their_greedy(theirs.eval(), torch.tensor([5, 6]), 8)
    assert sampled("--top-p", 1e-6, "-n", 8) == greedy
    assert sampled("--temperature", 0, f"data.eos_id={greedy[3]}") == greedy[: greedy.index(greedy[3])]


@pytest.mark.hub
def test_smollm2_has_the_loss_of_transformers_fine_tunes_and_upcycles(hub_model):
    theirs = load(hub_model, dtype=torch.float32)
    text = PROSE[:1500].strip()
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(hub_model)(text)["input_ids"][:65])
    Path("run.toml").write_text(f'model.source = "{hub_model}"\ndata = {{paths = "notes.txt", shuffle = false}}\n')
    short = "train.seq_len=64 train.global_batch=1 train.device=cpu checkpoint.every=0"
    Path("notes.txt").write_text(transformers.AutoTokenizer.from_pretrained(hub_model).decode(ids))
    train(f"out=tuned {short} train.steps=3 optimizer.lr=1e-4")
    first, *_, last = (each["loss"] for each in metrics("tuned"))
    assert first == pytest.approx(their_loss(theirs, ids), rel=1e-5)
    assert last < first / 2
    dense_layers = json.dumps([index for index in range(30) if index % 10], separators=(",", ":"))
    assert "upcycled" in train(f"out=moe {short} train.steps=1 model.experts=4 model.dense_layers={dense_layers}")
    assert metrics("moe")[0]["loss"] == pytest.approx(first, rel=1e-5)


def test_an_export_of_gigabytes_says_so(capsys):
    print_written("big", tiny(), Origin({}, {}, None, []), {}, [8 * 10**9, 82 * 10**8], "bf16")
    assert "2 tensors in bf16 (16.2 GB)" in capsys.readouterr().out
