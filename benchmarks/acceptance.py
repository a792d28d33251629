"""The acceptance job for a Slurm cluster: bf16 `verify`, a kill and a resume, and throughput beside the plan."""

import argparse
import json
import math
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from shutil import which
from statistics import median

import numpy as np

from benchmarks.gpu.contest import STEPS
from shardwise.config.load import changed, load_run, to_toml
from shardwise.config.run import Run
from shardwise.errors import InputError
from shardwise.plan.planner import plan

SAVED, KILLED, LAST = 10, 18, 40  # steps
SETTLING = 5  # steps after a start that are not timed
# The first step after a resume has the same weights and data. Later ones follow gradients that a GPU adds in any order.
FIRST_LOSS, LATER_LOSSES = 1e-5, 1e-2

Metrics = dict[int, dict[str, float]]  # by step


def write_run(folder: Path, ranks: int, device: str, overrides: list[str]) -> Run:
    workload, file = STEPS[device], folder / "run.toml"
    batch = {"global_batch": workload.global_batch * ranks, "steps": LAST, "eval_batches": 1}
    tables = {
        "out": str(folder / "run"),
        "data": {"paths": [str(folder / "tokens.npy")]},
        "train": batch | {"device": device, "precision": "bf16"},
        "layout": {"dp": ranks, "ep": math.gcd(ranks, 8)},
        "checkpoint": {"every": SAVED, "keep": 1},
        "cluster": {"name": "h100" if device == "cuda" else "cpu"},
    }
    file.write_text(to_toml(changed(workload.run(), tables)))
    run = load_run(str(file), overrides, ranks)
    file.write_text(to_toml(run))
    # Common and rare tokens, so that the loss falls and tells one batch from another.
    tokens = np.random.default_rng(0).zipf(1.2, min(LAST * run.tokens_per_step + 1, 2**26)) % run.model.vocab
    np.save(folder / "tokens.npy", tokens.astype(np.uint32))
    return run


def metrics(run: Run) -> Metrics:
    file = Path(run.out, "metrics.jsonl")
    return {each["step"]: each for each in map(json.loads, file.read_text().split("\n")[:-1])} if file.exists() else {}


def resume_fault(before: Metrics, after: Metrics) -> str:
    """The steps between the checkpoint and the kill ran twice. A step that was not run again keeps its old time."""
    if list(after) != list(range(1, LAST + 1)):
        return f"the metrics do not hold steps 1 to {LAST} once each"
    again = [step for step in before if before[step]["step_time_s"] != after[step]["step_time_s"]]
    if again[:1] != [SAVED + 1]:
        return f"it did not go on from the checkpoint of step {SAVED}"
    for step in again:
        old, new = before[step]["loss"], after[step]["loss"]
        if not math.isclose(old, new, rel_tol=FIRST_LOSS if step == again[0] else LATER_LOSSES):
            return f"the loss of step {step} was {old} before the kill, and {new} after it"
    return ""


def checks(run: Run, folder: Path, srun: list[str]) -> Iterator[tuple[str, str]]:
    """Each check with its fault, if any."""

    def start(log: str, module: str, *arguments: str) -> str:
        command = [*srun, sys.executable, "-m", module, *arguments]
        print(f"$ {shlex.join(command)}", file=sys.stderr, flush=True)
        with (folder / log).open("w") as file:
            status = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file).returncode
        return f"exit status {status}; see {folder / log}" if status else ""

    run_file = str(folder / "run.toml")
    yield f"verify in {run.train.precision}", start("verify.log", "shardwise", "verify", run_file)
    failed = start("killed.log", "benchmarks.doomed_rank", str(KILLED), run.out, "train", run_file)
    before = metrics(run)
    ended = failed and SAVED < len(before) < KILLED
    yield "a killed rank ends the job", "" if ended else f"it recorded {len(before)} steps; see {folder / 'killed.log'}"
    if ended:
        undisturbed = f"checkpoint.every={LAST}"  # since these are the steps that are timed
        failed = start("resumed.log", "shardwise", "train", run_file, undisturbed)
        yield "resume", failed or resume_fault(before, metrics(run))


def print_throughput(run: Run) -> None:
    timed, planned = [each for step, each in metrics(run).items() if step > SAVED + SETTLING], plan(run)
    speed, peak = median(each["tokens_per_s"] for each in timed) / run.layout.ranks, timed[-1]["peak_memory_gib"]
    print(f"\n| a rank's | planned for {planned.machine.name} | measured |\n|---|--:|--:|")
    print(f"| tokens/s | {planned.tokens_per_s_per_gpu:,.0f} | {speed:,.0f} |")
    print(f"| peak GiB | {planned.peak_memory_gib:.2f} | {peak:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.acceptance", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="of the run file, such as cluster.name=h200")
    parser.add_argument("--ranks", type=int, required=True, help="tasks to start, one for each GPU")
    parser.add_argument("--srun", default="", metavar="OPTIONS", help="such as --srun='-N2 --gpus-per-node=8'")
    parser.add_argument("--out", type=Path, default=Path("runs/acceptance"), help="a new folder that all nodes see")
    parser.add_argument("--cpu", action="store_true", help="rehearse on CPU ranks at tiny sizes")
    arguments = parser.parse_args()
    folder = arguments.out.absolute()
    if arguments.ranks < 2:
        parser.error(f"--ranks is {arguments.ranks}; use 2 or more")
    if not which("srun"):
        parser.error("there is no srun here; run this on a node of a Slurm cluster")
    if (folder / "run").exists():
        parser.error(f"{folder} holds an earlier job; remove it, or give another --out")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        run = write_run(folder, arguments.ranks, "cpu" if arguments.cpu else "cuda", arguments.overrides)
    except (InputError, OSError) as error:
        parser.error(str(error))
    srun, faults = ["srun", f"--ntasks={arguments.ranks}", "--kill-on-bad-exit", *shlex.split(arguments.srun)], []
    for name, fault in checks(run, folder, srun):
        print(f"- {name}: {f'FAILED, {fault}' if fault else 'passed'}", flush=True)
        faults.append(fault)
    if LAST in metrics(run):
        print_throughput(run)
    sys.exit(any(faults))


if __name__ == "__main__":
    main()
