"""Time one user's script under shardwise's library and under DeepSpeed, at ep 2, and print a Markdown table."""

import argparse
import sys
from contextlib import redirect_stdout
from functools import partial
from statistics import median

from transformers.utils.logging import disable_progress_bar

from benchmarks import peers
from benchmarks.library_contender import shardwise_library
from benchmarks.step_speed import processor
from benchmarks.turns import ContenderError, race
from benchmarks.workloads import WORKLOADS

SPARSE = ("coarse", "fine")
ROUTINGS = {"dropless": False, "capacity factor 1": True}
LIBRARIES = {"shardwise": shardwise_library, "DeepSpeed": peers.deepspeed_ep}


def rows(workload: str, rounds: int) -> list[str]:
    contenders = {
        f"{library}, {routing}": partial(script, dropping=dropping)
        for routing, dropping in ROUTINGS.items()
        for library, script in LIBRARIES.items()
    }
    with redirect_stdout(sys.stderr):  # Libraries log to stdout, which is for the table.
        results = race(contenders, WORKLOADS[workload], rounds, steps_per_turn=2).results
    lines = []
    for routing in ROUTINGS:
        ours, theirs = (results[f"{library}, {routing}"] for library in LIBRARIES)
        # Taking each round's ratio first cancels the machine's drift.
        ratio = median(a / b for a, b in zip(ours.tokens_per_second, theirs.tokens_per_second, strict=True))
        speeds = " | ".join(f"{median(each.tokens_per_second):,.0f}" for each in (ours, theirs))
        lines.append(
            f"| {workload} | {routing} | {speeds} | {ratio:.2f} | {ours.peak_mib:,.0f} / {theirs.peak_mib:,.0f} "
            f"| {ours.first_loss:.5f} / {theirs.first_loss:.5f} |"
        )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.library_speed", description=__doc__)
    parser.add_argument("--workload", choices=SPARSE, nargs="+", default=SPARSE, help="default: both")
    parser.add_argument("--rounds", type=int, default=6, metavar="N", help="turns of each (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}; use 1 or more")
    disable_progress_bar()
    try:
        lines = [line for workload in arguments.workload for line in rows(workload, arguments.rounds)]
    except ContenderError as error:
        sys.exit(f"error: {error}")
    print(f"{processor()}. Medians of {arguments.rounds} rounds.\n")
    print("| workload | routing | shardwise tokens/s | DeepSpeed tokens/s | ratio | MiB | first loss |")
    print("|---|---|--:|--:|--:|--:|--:|", *lines, sep="\n")


if __name__ == "__main__":
    main()
