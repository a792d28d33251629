"""Run the GPU benchmarks and tests within a time limit. It needs no network, and shardwise need not be installed."""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
SHARDWISE_NEEDS = ("torch", "numpy", "pydantic", "safetensors", "tokenizers", "yaml", "tomli_w", "filelock")
TEST_WORKERS = 8  # most of the tests' time goes to compiling, which takes cores and not the GPU


class Part(NamedTuple):
    share: float  # of the time limit, at most
    arguments: list[str]  # of Python
    needs: tuple[str, ...] = ()


def parts(cpu: bool) -> dict[str, Part]:
    """The timings come first, one at a time. The tests get whatever time is left."""
    files = [str(each) for each in sorted(ROOT.glob("tests/test_*.py")) if "mark.gpu" in each.read_text("utf-8")]
    workers = [f"-n{min(TEST_WORKERS, os.cpu_count() or 1)}"] * bool(find_spec("xdist") and not cpu)
    tests = ["-m", "pytest", "-q", "-pno:cacheprovider", "-mgpu", *workers, *files]
    device = "cpu" if cpu else "cuda"
    return {
        "layer": Part(0.2, ["-m", "benchmarks.gpu.layer", device]),
        "step": Part(0.45, ["-m", "benchmarks.gpu.step", device]),
        "tests": Part(1, tests, ("pytest", "cloudpickle", "psutil", "typer", "rich")),
    }


def run_part(part: Part, seconds: float) -> str:
    if missing := [name for name in (*SHARDWISE_NEEDS, *part.needs) if not find_spec(name)]:
        return f"skipped, since these are not installed: {', '.join(missing)}"
    path = os.pathsep.join([str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    environment |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with subprocess.Popen([sys.executable, *part.arguments], cwd=ROOT, env=environment, process_group=0) as process:
        try:
            return "FAILED" if process.wait(seconds) else "done"
        except subprocess.TimeoutExpired:
            return "OUT OF TIME"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its ranks and compilers, which would hold the GPU


def sees_a_gpu() -> bool:
    import torch

    return torch.cuda.device_count() > 0


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts(False), metavar="PART", help="some of: %(choices)s")
    parser.add_argument("--minutes", type=float, default=7.8, help="the limit for all of it (default: %(default)s)")
    parser.add_argument("--cpu", action="store_true", help="rehearse on a CPU at tiny sizes; the figures mean nothing")
    arguments = parser.parse_args()
    if not (arguments.cpu or (find_spec("torch") and sees_a_gpu())):
        parser.error("PyTorch sees no GPU here; --cpu rehearses without one")
    limit, outcomes, summary = 60 * arguments.minutes, [], []
    for name, part in parts(arguments.cpu).items():
        if name in (arguments.only or [name]):
            print(f"\n## {name}\n", flush=True)
            begun = time.monotonic()
            outcomes.append(run_part(part, min(part.share * limit, started + limit - begun)))
            summary.append(f"- {name}: {outcomes[-1]} ({time.monotonic() - begun:.0f} s)")
    print("\n## summary\n", *summary, sep="\n")
    sys.exit("done" not in outcomes or not {"FAILED", "OUT OF TIME"}.isdisjoint(outcomes))


if __name__ == "__main__":
    main()
