"""Refuses a choice of kernels that this machine cannot run, before a rank starts or a file changes."""

from shardwise.config.run import Run
from shardwise.train.job import place_in_started_job


def check_kernels(run: Run) -> None:
    if run.train.expert_kernels == "triton" and run.model.moe_layers:  # only then does the launcher import PyTorch
        from shardwise.kernels.device import choose_device
        from shardwise.kernels.triton_moe.needs import check_triton

        # A started job may hide the other ranks' GPUs. Each rank checks again, on the device that it got.
        check_triton(run.train, choose_device(run.train, 0, 1 if place_in_started_job() else run.layout.ranks))
