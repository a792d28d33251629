"""Steps of real ranks, recorded: what the trace holds, whom it blames, and that recording changes nothing."""

import json
import time
from collections import Counter
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from rig import shardwise, succeed, tiny, watch, with_trainers

from shardwise.data.dataset import Dataset
from shardwise.errors import RunError
from shardwise.kernels.streams import side_stream
from shardwise.program.actions import Forward
from shardwise.program.lower import lower
from shardwise.program.trace import Trace, name_of, traces_folder
from shardwise.train.record import clock
from shardwise.train.record.clock import clock_offset
from shardwise.train.record.recorder import Recorder
from shardwise.view.accounts import PEERS, totals
from shardwise.view.collectives import collectives
from shardwise.view.findings import findings, straggler
from shardwise.view.meetings import Meetings
from shardwise.view.source import simulate

DELAY_S = 2.0  # far more than a busy machine adds to a step of the tiny model


def record(run, meddle=lambda trainer: None):
    """Takes two steps and gives the trace of the second, in which `meddle` acts, with each rank's weights after it."""
    run = run.model_copy(
        update={"out": str(Path("out").resolve()), "record": run.record.model_copy(update={"every": 2})}
    )

    def on_rank(trainer):
        dataset, recorder = Dataset.random(run, 2), Recorder(trainer, 1)
        trainer.step(1, dataset.step(1, trainer.rows))
        meddle(trainer)
        with recorder.watching(2):
            figures = trainer.step(2, dataset.step(2, trainer.rows))
        recorder.save(figures)
        return torch.cat([bucket.master for bucket in trainer.store.buckets])

    weights = with_trainers(run, on_rank)
    return Trace.load(traces_folder(run.out) / "step-2.json.gz"), weights


def slow_down(rank):
    def meddle(trainer):
        def dawdle(action):
            if isinstance(action, Forward) and any(each.kind == "attend" for each in action.block.segments):
                time.sleep(DELAY_S / count)

        actions = trainer.program.actions[trainer.mesh.coordinates.pp]
        count = sum(isinstance(each, Forward) and "attend" in str(each.block) for each in actions)
        if trainer.mesh.rank == rank:
            watch(trainer, before_action=dawdle)

    return meddle


@pytest.mark.parametrize(
    ("layout", "rank"), [({"dp": 4, "ep": 2}, 2), ({"pp": 2, "tp": 2}, 3), ({"pp": 4}, 1)], ids=["ep", "tp", "pp"]
)
def test_a_planted_delay_names_its_rank(layout, rank):
    trace, _ = record(tiny(**layout), slow_down(rank))
    found = straggler(Meetings(trace))
    assert found.rank == rank
    assert found.excess == pytest.approx(DELAY_S, rel=0.4)
    assert 0.5 * DELAY_S < found.saving < trace.duration
    assert findings(trace)[0].text.startswith(f"Rank {rank} is the straggler")
    if trace.layout.pp == 1:  # the others' time is booked as waiting, and not as transfer
        assert totals(trace)[PEERS] > 0.6 * DELAY_S


def test_a_trace_gives_the_bytes_that_are_offloaded_and_reloaded():
    trace, _ = record(tiny(offload_activations=True, train={"micro_batch": 2}))
    events = trace.timelines[0].events
    out, back = (sorted(each.bytes for each in events if each.kind == kind) for kind in ("offload", "reload"))
    assert out == back
    assert min(out) > 0


@pytest.mark.parametrize(
    "layout",
    [
        {"dp": 2, "ep": 2, "pp": 2, "schedule": "dualpipe-v", "overlap": True, "recompute": "full", "zero": 3},
        {"tp": 2, "pp": 2, "ep": 2, "schedule": "zero-bubble", "zero": 0, "model": {"tie_embeddings": True}},
        {},
    ],
    ids=["dualpipe", "tied", "alone"],
)
def test_a_trace_holds_every_action_of_every_rank(layout):
    run = tiny(**layout)
    trace, _ = record(run)
    program, meetings = lower(run), Meetings(trace)
    assert [each.ranks for each in trace.timelines] == [range(rank, rank + 1) for rank in range(run.layout.ranks)]
    for rank, timeline in enumerate(trace.timelines):
        actions = [each[:5] for each in timeline.events if each.kind not in ("input", "launch", "metrics")]
        assert actions == [name_of(each) for each in program.actions[run.layout.coordinates(rank).pp]]
        compute = [each for each in timeline.events if each.lane == "compute"]
        assert [each.start for each in compute[1:]] == [each.end for each in compute[:-1]]
        assert all(0 <= each.waiting + each.inside <= each.end - each.start + 1e-6 for each in timeline.events)
        assert 0 < timeline.resting_memory <= timeline.peak_memory

    # On one clock, no all-to-all ends before its last rank has come.
    for stage, events in enumerate(meetings.events):
        for index in (i for i, each in enumerate(events) if each.lane == "expert"):
            came = meetings.latest(meetings.at[stage][index - 1], meetings.start)
            assert (meetings.end[stage][index] >= came).all()
    assert meetings.replay([np.zeros_like(each) for each in meetings.own]) == pytest.approx(trace.duration)
    assert sum(totals(trace).values()) == pytest.approx(trace.duration, rel=1e-4)
    assert {sum(each) for each in trace.loads.values()} == {run.tokens_per_step * run.model.top_k}


def test_bytes_and_tokens_are_those_that_moved_and_recording_changes_no_weight():
    run = tiny(dp=2, ep=2, pp=2)
    trace, weights = record(run)
    events = [each for timeline in trace.timelines for each in timeline.events]
    for layer, loads in trace.loads.items():
        work = [each for each in events if (each.kind, each.subject) == ("forward", f"experts.{layer}")]
        assert sum(each.tokens for each in work) == sum(loads)
    sent = sum(each.bytes for each in events if each.kind == "exchange")
    assert sent == 2 * run.tokens_per_step * run.model.hidden * 4
    combines = [each for each in events if (each.kind, each.subject) == ("combine", "activations")]
    assert all(each.bytes == each.tokens * run.model.hidden * 4 for each in combines)
    planned = simulate(run).trace
    assert [row[:2] for row in collectives(trace)] == [row[:2] for row in collectives(planned)]

    def plain(trainer):
        dataset = Dataset.random(run, 2)
        for step in (1, 2):
            trainer.step(step, dataset.step(step, trainer.rows))
        return torch.cat([bucket.master for bucket in trainer.store.buckets])

    assert all(map(torch.equal, weights, with_trainers(run, plain)))


def take_steps(trainer, steps):
    dataset, recorder = Dataset.random(trainer.run, steps), Recorder(trainer, 1)
    for step in range(1, steps + 1):
        with recorder.watching(step):
            figures = trainer.step(step, dataset.step(step, trainer.rows))
        if recorder.has_unsaved:
            recorder.save(figures)


def test_a_slow_save_is_no_part_of_the_next_step_and_makes_no_new_connections():
    run = tiny(dp=2, out=str(Path("out").resolve()), record={"every": 1})

    def on_rank(trainer):
        save = Trace.save
        Trace.save = lambda trace, path: (time.sleep(DELAY_S * (trace.step == 1)), save(trace, path))
        torch.distributed.gather_object = None
        take_steps(trainer, 2)

    with_trainers(run, on_rank)
    starts = [each.events[0].start for each in Trace.load(traces_folder(run.out) / "step-2.json.gz").timelines]
    assert max(starts) < DELAY_S / 2


def test_only_a_trace_that_was_asked_for_can_end_a_run():
    Path("traces").write_text("in the way")
    run = tiny(out=str(Path.cwd()), train={"steps": 1})

    def on_rank(trainer):
        take_steps(trainer, 1)
        trainer.run = run.model_copy(update={"record": run.record.model_copy(update={"steps": (1,)})})
        with pytest.raises(RunError, match="cannot write in"):
            take_steps(trainer, 1)

    with_trainers(run, on_rank)


def test_a_profiled_step_is_not_recorded_unasked():
    run = tiny(out=str(Path("out").resolve()), train={"steps": 3}, record={"profile": [3]})
    with_trainers(run, lambda trainer: take_steps(trainer, 3))
    assert [each.name for each in traces_folder(run.out).glob("step-*")] == ["step-2.json.gz"]


def test_no_transfer_between_stages_is_waited_for_early():
    run = tiny(dp=2, pp=2, out=str(Path("out").resolve()), record={"every": 1})

    def on_rank(trainer):
        early = set()
        clock.HostClock.when_done = lambda self, works, lane: early.add(lane)
        take_steps(trainer, 1)
        return early

    assert with_trainers(run, on_rank) == [{"Gather", "Reduce"}] * 4


def test_recordings_share_side_streams_that_nccl_does_not_use(monkeypatch):
    for name in ("Stream", "Event", "stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    try:
        for _ in range(2):
            clock.CudaClock().when_done([], "a lane")
    finally:
        side_stream.cache_clear()
    torch.cuda.Stream.assert_called_once_with(priority=-1)


@pytest.mark.gpu
def test_cuda_events_time_a_step():
    trace, _ = record(tiny(train={"device": "cuda"}))
    assert trace.facts.device == torch.cuda.get_device_name()
    assert all(0 <= each.start <= each.end and each.memory > 0 for each in trace.timelines[0].events)


@pytest.mark.parametrize("ahead", [0.0, 1234.5, -0.25])
def test_barriers_find_the_offset_between_two_clocks(ahead):
    random = np.random.default_rng(0)
    all_there = np.arange(8.0)
    own, other = (np.stack([all_there - random.random(8) / 100, all_there + random.random(8) / 100]) for _ in range(2))
    assert clock_offset(own + ahead, other) == pytest.approx(ahead, abs=0.003 if ahead else 0)


def test_train_records_and_profiles_and_view_reads_the_folder():
    Path("run.toml").write_text(
        'out = "out"\n[model]\nlayers = 1\nhidden = 32\n[train]\nsteps = 12\nseq_len = 16\neval_batches = 1\n'
        "[layout]\ndp = 2\nep = 2\n[record]\nprofile = [3]\nevery = 7\n"
    )
    succeed("train", "run.toml")
    names = sorted(each.name for each in traces_folder("out").iterdir())
    assert names == ["profile-step-3-rank-0.json", "step-10.json.gz", "step-7.json.gz"]
    ranges = Counter(each.get("name") for each in json.loads(Path("out/traces", names[0]).read_text())["traceEvents"])
    assert ranges["forward experts.0, micro-batch 0"] == ranges["dispatch gradients, layer 0, micro-batch 0"] == 1

    viewed = shardwise("view", "out")
    assert viewed.returncode == 0, viewed.stderr
    for words in ("step 10, measured", "Balanced routing would save", "the plan for an ordinary CPU", "bus bandwidth"):
        assert words in viewed.stdout
    assert Path("out/view.html").stat().st_size > 0
    assert "step 7, measured" in shardwise("view", "out", "--step", "7", "--perfetto", "step.pftrace").stdout
    missing = shardwise("view", "out", "--step", "8")
    assert (missing.returncode, missing.stderr) == (2, "error: out holds no trace of step 8; use --step 7 or 10\n")
