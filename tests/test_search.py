"""The search for layouts: what it finds, the margins that it keeps, and the run files that it writes."""

import gc
import json
import math
import re
import tomllib
from itertools import product
from pathlib import Path

import pytest
from rig import shardwise, succeed

from shardwise.config.brief import to_brief_toml
from shardwise.config.load import changed, load_run, load_table, make_run, to_toml
from shardwise.errors import InputError
from shardwise.plan.load import under
from shardwise.plan.machine import GIB
from shardwise.plan.planner import needs, plan
from shardwise.plan.search import Search, family
from shardwise.plan.space import RECOMPUTATIONS, ROUTES, Space, relaid
from shardwise.section import dotted


@pytest.fixture(autouse=True)
def without_collecting():
    """As in the command, where it would take a third of the time."""
    gc.disable()
    yield
    gc.enable()


def llama(*overrides):
    return load_run("demo", ["model.source=llama-3.1-8b", "layout.ep=1", "train.seq_len=4096", *overrides])


def mixture(layers=4, **cluster):
    model = {"layers": layers, "hidden": 2048, "heads": 16, "vocab": 8192, "experts": 16, "expert_ffn": 1024}
    return make_run({"model": model, "train": {"seq_len": 2048, "global_batch": 32}, "cluster": cluster})


@pytest.mark.parametrize(("gpus", "memory_gib"), [(4, 80), (4, 4.6), (2, 5.2)])
def test_the_search_finds_what_simulating_everything_finds(gpus, memory_gib):
    model = {"layers": 3, "hidden": 2048, "heads": 2, "kv_heads": 2, "ffn": 2048, "experts": 2, "expert_ffn": 2048}
    train, cluster = {"seq_len": 2048, "global_batch": 4}, {"memory_gib": memory_gib, "gpus_per_node": 2}
    run = make_run({"model": model | {"vocab": 8192}, "train": train, "cluster": cluster})
    keep = [*ROUTES, "offload_activations"]
    space, best = Space(run, gpus, 2, keep), {}
    layouts = [each for split in space.splits for piped in space.depths(split) for each in space.schedules(piped)]
    for each, zero, recompute in product(layouts, (1, 2, 3), RECOMPUTATIONS):
        if (planned := plan(relaid(each, zero=zero, recompute=recompute))).needs.gpu <= 0.95 * memory_gib * GIB:
            best[family(each)] = min(best.get(family(each), math.inf), planned.step_time_s)
    found = Search(run, gpus, most=5, keep=keep)
    assert found.is_exhaustive
    assert found.simulated < 9 * len(layouts) / 2
    assert [each.step_time_s for each in found.shortlist] == sorted(best.values())[:5]


@pytest.mark.parametrize(
    ("source", "batch", "gpus"),
    [("qwen3-30b-a3b", 256, 16), ("qwen3-235b-a22b", 4096, 256), ("deepseek-v3", 15360, 2048)],
)
def test_the_written_layout_of_a_large_job_has_room_to_spare_under_uneven_routing(source, batch, gpus):
    table = {"model": {"source": source}, "train": {"seq_len": 4096, "global_batch": batch}}
    (best,) = Search(make_run(table), gpus, most=1, effort=0.1).shortlist
    Path("best.toml").write_text(to_brief_toml(best.run, table))
    assert needs(load_run("best.toml", ["cluster.load=2"])).gpu <= 0.95 * 79.2 * GIB
    assert best.mfu > 0.2


def test_a_layout_that_fits_only_an_even_load_gives_way_and_the_winner_takes_what_it_is_said_to():
    def search(**cluster):
        return Search(changed(mixture(**cluster), {"train": {"micro_batch": 4}}), 8, 1, ["micro_batch", *ROUTES])

    (fastest,) = search(load=0, peak_load=0).shortlist
    room = fastest.fullest.needed / GIB + 0.01
    (reckless,) = search(load=0, peak_load=0, headroom=0, memory_gib=room).shortlist
    assert not plan(under(reckless.run, 2)).fits
    found = search(load=0, headroom=0, memory_gib=room)
    (safe,) = found.shortlist
    most = found.most_load(safe)
    assert found.is_safe
    assert found.needs(safe).gpu == plan(under(safe.run, 2)).fullest.needed
    assert most >= 2
    assert plan(under(safe.run, most)).fits
    assert most == 7 or not plan(under(safe.run, min(7, 1.5 * most))).fits


def test_margins_are_given_up_last_and_that_is_said():
    asked = "plan", "demo", "--search", "--gpus", 1, "cluster.memory_gib=1.03"
    assert "These only just fit" in succeed(*asked)
    listed = json.loads(succeed(*asked, "--json"))
    assert {(each["fits"], each["keeps_margins"]) for each in listed} == {(True, False)}


def test_any_number_of_chunks_is_tried():
    run = llama("model.layers=30", "model.vocab=256", "train.global_batch=4", "layout.dp=1", "layout.pp=2")
    listed = Search(changed(run, {"layout": {"schedule": "interleaved"}}), 2, 3, ["pp", "schedule"]).shortlist
    assert 15 % listed[0].run.layout.chunks == 0  # no power of two shares out 15 layers evenly


def test_replicas_two_hops_and_offloaded_activations_are_chosen_where_they_win():
    skewed = changed(mixture(load=4, gpus_per_node=8), {"layout": {"dp": 8, "ep": 8}})
    (best,) = Search(skewed, 8, 1, ["ep", "dp"]).shortlist
    assert best.run.layout.rebalance in (True, "always")
    assert best.step_time_s < Search(skewed, 8, 1, ["ep", "dp", "rebalance"]).shortlist[0].step_time_s

    far = changed(mixture(gpus_per_node=8), {"model": {"top_k": 8}, "layout": {"dp": 16, "ep": 16, "dispatch": "flat"}})
    assert Search(far, 16, 1, ["ep", "dp"]).shortlist[0].settled.layout.dispatch == "hierarchical"
    assert Search(far, 16, 1, ["ep", "dp", "dispatch"]).shortlist[0].settled.layout.dispatch == "flat"

    long = llama("model.layers=8", "train.seq_len=131072", "train.global_batch=1", "layout.dp=1", "cluster.name=b200")
    roomy, cramped = (
        Search(changed(long, {"cluster": {"memory_gib": 87, "host_memory_gib": host}}), 1, 1) for host in (4096, 45)
    )
    assert (roomy.is_safe, roomy.shortlist[0].run.layout.offload_activations) == (True, True)
    assert (cramped.is_safe, cramped.shortlist[0].run.layout.offload_activations) == (False, False)


def test_a_leaner_layout_is_offered_with_the_keys_that_give_it():
    asked = "model.source=qwen3-30b-a3b", "train.seq_len=4096", "train.global_batch=256", "--search", "--gpus", 16
    said = succeed("plan", "demo", *asked, "--top", 1, "--write", "best.toml")
    slower, less, keys = re.search(r"is (\S+)% slower in (\S+) GiB less.*\n(.*)", said).groups()
    first, leaner = (load_run("best.toml", each) for each in ([], keys.split()))
    assert 100 * (plan(leaner).step_time_s / plan(first).step_time_s - 1) == pytest.approx(float(slower), abs=0.05)
    roomy, lean = (max(needs(each).gpu, needs(under(each, 2)).gpu) for each in (first, leaner))
    assert (roomy - lean) / GIB == pytest.approx(float(less), abs=0.05)
    assert float(less) > 6
    assert float(slower) <= 12


def test_the_best_layout_is_written_as_a_run_that_plans_the_same():
    asked = "demo", "--search", "--gpus", 4, "--keep", "layout.ep", "--json", "--write", "best.toml"
    listed = json.loads(succeed("plan", *asked))
    assert [each["step_time_s"] for each in listed] == sorted(each["step_time_s"] for each in listed)
    assert {each["layout"]["ep"] for each in listed} == {2}
    assert plan(load_run("best.toml")).summary().items() <= listed[0].items()
    another = ["model.source=mixtral-8x7b"]
    assert load_run("best.toml", another).model == load_run("demo", another).model


@pytest.mark.parametrize("overrides", [[], ["model.source=deepseek-v3", "routing.bias_rate=0"], ["lora.rank=4"]])
def test_a_written_file_has_no_key_that_could_be_left_out(overrides):
    Path("whole.toml").write_text(to_toml(run := load_run("demo", overrides)))
    Path("brief.toml").write_text(text := to_brief_toml(run, load_table("whole.toml", ())))
    assert tomllib.loads(to_toml(load_run("brief.toml"))) == tomllib.loads(to_toml(run))
    defaults = dict(dotted(make_run({"model": {"source": run.model.source}}).model_dump(mode="json")))
    assert [key for key, value in dotted(tomllib.loads(text)) if defaults[key] == value] == ["model.source"]


def test_a_file_that_is_written_over_is_kept():
    for text in ("seed = 1\n", None, "seed = 2\n"):
        if text:
            Path("best.toml").write_text(text)
        succeed("plan", "demo", "--search", "--top", 1, "-o", "best.toml")
    assert [each.read_text() for each in sorted(Path().glob("*.bak"))] == ["seed = 1\n", "seed = 2\n"]
    assert load_run("best.toml").model.source == load_run("demo").model.source


def test_the_search_keeps_what_an_automatic_layout_is_given_and_names_it_if_nothing_suits():
    run = load_run("demo", ["layout=auto", "layout.zero=2", "train.micro_batch=2"])
    assert {(each.run.micro_batch, each.run.layout.zero) for each in Search(run, 2).shortlist} == {(2, 2)}
    with pytest.raises(InputError, match=r"what it was to keep \(tp = 2\)"):
        Search(load_run("demo", ["layout.tp=2"]), 1, keep=["layout.tp"])


def test_train_chooses_a_layout_and_warns_of_one_that_will_not_fit(tmp_path):
    from shardwise.launcher.fitting import fit_warning, with_best_layout
    from shardwise.launcher.job import Place

    run = load_run("demo", ["layout=auto", "layout.zero=2", "train.device=cpu"], job_ranks=4)
    chosen = with_best_layout(run, Place(0, 4, 0, 4))
    assert (chosen.layout.ranks, chosen.layout.zero, chosen.layout.auto) == (4, 2, False)
    assert chosen.train.global_batch == run.train.global_batch
    assert fit_warning(chosen, 4) is None
    assert "unlikely to fit" in fit_warning(llama("layout.dp=8", "layout.zero=0", "cluster.name=a100"), 8)
    short = "train.steps=1", "train.eval_batches=1", "checkpoint.every=0", "train.sample_prompt=''"
    result = shardwise("train", "demo", "layout=auto", *short)
    assert result.returncode == 0, result.stderr


def test_an_automatic_layout_for_slurm_is_refused_with_a_command_that_fixes_one():
    refused = shardwise("train", "demo", "layout=auto", "train.steps=7", "--slurm")
    assert refused.returncode == 2
    advice = re.search(r"`shardwise (plan .*?)`", " ".join(refused.stderr.split()))[1]
    assert shardwise(*advice.replace(" N ", " 2 ").split()).returncode == 0
    best = load_run("best.toml")
    assert (best.layout.auto, best.layout.ranks, best.steps) == (False, 2, 7)
