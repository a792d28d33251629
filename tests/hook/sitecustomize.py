"""Each Python process that the tests start imports this first, since its folder is on their path."""

import atexit
import gc
import os
import sys
from pathlib import Path

# Importing PyTorch makes a million objects that stay, and the collector would walk them again and again.
gc.set_threshold(100_000, 100)
atexit.register(gc.freeze)

started_as = sys.orig_argv[-1]
if "STAND_IN_GPU" in os.environ or "forkserver" in started_as:
    sys.path.append(str(Path(__file__).parents[1]))  # for the stand-in, and the helpers that are preloaded
if "STAND_IN_GPU" in os.environ and "resource_tracker" not in started_as:  # which needs no PyTorch
    import stand_in_gpu

    stand_in_gpu.install(int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0))
