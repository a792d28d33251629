"""`shardwise train`, as a user runs it."""

import os
import pty
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from rig import command, on_ranks, shardwise, tiny
from runs import is_alive, metrics, steps, train, try_train, wait_until

from shardwise.checkpoint.reader import kept_steps, open_checkpoint
from shardwise.config.load import load_run, to_toml
from shardwise.errors import RunError


@pytest.fixture(autouse=True)
def run_file(own_folder):
    np.save("tokens.npy", np.random.default_rng(0).integers(20, size=4000))
    run = tiny(dp=2, ep=2, out="out", data={"paths": ["tokens.npy"], "holdout": 0.1}, train={"micro_batch": 1})
    Path("run.toml").write_text(to_toml(run))


def test_a_run_says_what_it_does_and_writes_metrics_and_its_run_file():
    done = shardwise("train", "run.toml", "train.eval_every=4", "optimizer.lr=0.01")
    assert (done.returncode, done.stderr) == (0, "")
    for words in (
        "fresh, from seed 0",
        "tokens.npy",
        "global 8 = micro 1 × accumulation 4 × dp 2",
        "step 10/10",
        "MFU",
    ):
        assert words in done.stdout
    assert "\x1b" not in done.stdout
    lines = metrics()
    assert [line["step"] for line in lines] == list(range(1, 11))
    assert [line["step"] for line in lines if "val_loss" in line] == [4, 8, 10]
    for key in ("loss", "aux_loss", "grad_norm", "lr", "step_time_s", "tokens_per_s", "mfu", "peak_memory_gib"):
        assert all(line[key] > 0 for line in lines)
    assert lines[-1]["val_loss"] < lines[0]["loss"] - 1
    assert load_run("out/run.toml") == load_run("run.toml", ["train.eval_every=4", "optimizer.lr=0.01"])

    again = shardwise("train", "run.toml")
    assert (again.returncode, metrics()) == (0, lines)
    assert "--fresh" in again.stdout

    train("optimizer.lr=0.01 train.stop_at=3", fresh=True)
    assert [(each["lr"], each["loss"]) for each in metrics()] == [(each["lr"], each["loss"]) for each in lines[:3]]
    assert metrics("out/earlier-1") == lines


def test_the_demo_runs_on_a_terminal_with_a_bar_and_ends_with_a_sample():
    ours, theirs = pty.openpty()
    arguments = command("train", "demo", "train.steps=3", "train.eval_batches=1")
    with subprocess.Popen(arguments, stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "110"}) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    assert process.returncode == 0
    assert all(words in shown.decode() for words in ("demo corpus", "━", "tokens/s", "validation loss", "model writes"))


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("layout.epp=2", "layout.ep"),
        ("layout.ep=3", "use 1, 2 or 4"),
        ("data.paths=nowhere", "nowhere"),
        ("model.vocab=10", "tokens.npy holds the token id 19"),
        ("out=tokens.npy/out", "cannot be written"),
    ],
)
def test_bad_input_exits_2_with_one_line_before_anything_starts(override, complaint):
    done = shardwise("train", "run.toml", override)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert complaint in done.stderr
    assert not Path("out").exists()


def test_gradients_that_stay_non_finite_stop_the_run():
    outcome = try_train("train.precision=fp16 model.init_std=1e4 train.steps=100 checkpoint.every=20")
    assert (outcome.status, kept_steps("out")) == (1, [20])
    assert "not finite in 21 steps in a row" in str(outcome.error)
    assert [(line["skipped"], line["grad_norm"]) for line in metrics()] == [(True, None)] * 21
    assert metrics()[-1]["loss_scale"] == 1


def test_a_short_run_that_learnt_nothing_fails_unsaved_and_starts_over_once_mended():
    outcome = try_train("train.precision=fp16 train.loss_scale=1e30 train.steps=2")
    assert (outcome.status, kept_steps("out")) == (1, [])
    assert "lower train.loss_scale" in str(outcome.error)
    assert (try_train("train.steps=2").status, kept_steps("out")) == (0, [2])


@contextmanager
def running_job():
    """Gives the launcher and its ranks in mid-training, and checks that none is left afterwards."""
    arguments = command("train", "run.toml", "train.steps=1000000")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0) as job:
        try:
            next(line for line in job.stdout if line.startswith("step"))
            family = psutil.Process(job.pid).children(recursive=True)
            yield job, [each for each in family if each.ppid() != job.pid]
            job.wait(60)
            deadline = time.monotonic() + 10
            while (left := [each for each in family if is_alive(each)]) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert left == []
            job.said, job.errors = "" if job.stdout.closed else job.stdout.read(), job.stderr.read()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.parametrize(("kill", "number"), [(os.killpg, signal.SIGUSR1), (os.kill, signal.SIGTERM)])
def test_ranks_listen_on_loopback_only_and_save_on_a_signal_to_the_launcher_or_its_whole_group(kill, number):
    with running_job() as (job, ranks):
        sockets = [each for rank in ranks for each in rank.net_connections()]
        assert len(ranks) == 2
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        kill(job.pid, number)
    assert (job.returncode, job.errors) == (128 + number, "")
    assert f"Stopped by {number.name}, and saved" in job.said
    assert open_checkpoint("out").step == steps()[-1]


def test_ctrl_c_saves_even_though_it_ends_the_reader_of_the_output():
    with running_job() as (job, _):
        job.stdout.close()
        os.killpg(job.pid, signal.SIGINT)
    assert (job.returncode, job.errors) == (130, "")
    assert open_checkpoint("out").step == steps()[-1]


def test_ctrl_c_while_the_ranks_are_starting_leaves_nothing_behind():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command("train", "run.toml", "train.steps=1000000"), **pipes, process_group=0) as job:
        try:
            wait_until(lambda: len(psutil.Process(job.pid).children()) == 2)  # the fork server has begun to import
            time.sleep(0.3)
            os.killpg(job.pid, signal.SIGINT)
            assert job.communicate(timeout=120)[1] == b""  # which ends only when no process holds the pipes
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    assert job.returncode == 130


def test_a_second_ctrl_c_ends_a_run_that_cannot_reach_its_next_step():
    with running_job() as (job, ranks):
        ranks[0].suspend()
        os.killpg(job.pid, signal.SIGINT)
        next(line for line in job.stdout if "Ctrl-C now ends at once" in line)
        os.killpg(job.pid, signal.SIGINT)
    assert (job.returncode, job.errors) == (130, "")


def test_a_killed_rank_ends_the_job_and_is_named():
    with running_job() as (job, ranks):
        max(ranks, key=lambda each: each.pid).kill()
    assert job.returncode == 1
    assert job.errors.startswith("error: rank 1 was killed by SIGKILL")


def test_no_rank_outlives_a_killed_launcher_not_even_a_frozen_one():
    with running_job() as (job, ranks):
        ranks[0].suspend()
        job.kill()
    assert job.returncode == -signal.SIGKILL


def test_the_first_failure_is_the_one_reported():
    def fail_on_one(rank):
        if rank.index == 2:
            raise ValueError("the cause")

    with pytest.raises(RunError, match=r"(?s)rank 2 failed.*the cause"):
        on_ranks(4, fail_on_one)
