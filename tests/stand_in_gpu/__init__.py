"""A stand-in for a CUDA device and NCCL, on which shardwise takes its GPU branches while the CPU computes.

`card.py` keeps its state, `modes.py` holds every operator to CUDA's rules, `operators.py` stands in for those that only
CUDA has, `runtime.py` for `torch.cuda` and `nccl.py` for the collectives. docs/gpu.md says what it can and cannot show.

Its options are the fields of `Card`. `plant` is Python source that runs in each process once the stand-in is there.
"""

import json
import os
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

VARIABLE = "STAND_IN_GPU"
# A plant. Triton's kernels raise here, and each time the kernel check has to start a new process.
NO_TRITON = "from shardwise.kernels.triton_moe import needs\nneeds.find_spec = lambda name: None\n"


def path_with_hook():
    hook = Path(__file__).parents[1] / "hook"
    return os.pathsep.join(filter(None, [str(hook), os.environ.get("PYTHONPATH")]))


def environment(**options):
    """Variables with which any Python process, and all that it starts, has the stand-in."""
    return {VARIABLE: json.dumps(options), "PYTHONPATH": path_with_hook()}


@contextmanager
def for_new_ranks(**options):
    """The ranks that this process starts meanwhile have the stand-in, though they come from the warm fork server."""
    with mock.patch("shardwise.launcher.local._rank_main", partial(_rank_main, environment(**options))):
        yield


def _rank_main(variables, job, inherited, *arguments):
    from shardwise.launcher import local
    from shardwise.launcher.job import Place

    os.environ.update(variables)
    install(next(each.rank for each in arguments if isinstance(each, Place)))
    local._rank_main(job, inherited | variables, *arguments)


def install(rank):
    """For the rest of this process's life."""
    from stand_in_gpu import modes, nccl, runtime
    from stand_in_gpu.card import card

    options = json.loads(os.environ[VARIABLE])
    plant = options.pop("plant", "")
    card.set_up(rank, **options)
    for part in (runtime, nccl, modes):
        part.install()
    exec(plant, {"card": card})
