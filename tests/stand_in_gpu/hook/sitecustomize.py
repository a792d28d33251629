"""Python imports this as it starts, where `stand_in_gpu.environment` has put its folder on the path."""

import os
import sys

import stand_in_gpu

if "resource_tracker" not in sys.orig_argv[-1]:  # which needs no PyTorch
    stand_in_gpu.install(int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0))
