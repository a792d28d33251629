"""One process of a contender: it builds the step, then sleeps on a pipe until it is told which steps to run.

`turns.py` starts it as `python -m benchmarks.rank FD`. A fresh interpreter imports only what its own contender needs,
so nobody is charged for another's libraries.
"""

import ctypes
import os
import re
import signal
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

PR_SET_PDEATHSIG = 1


def peak_resident_mib() -> float:
    # getrusage would not do: its peak starts from the parent's size at the fork.
    (kib,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kib) / 1024


def serve(pipe: Connection) -> None:
    import torch.distributed as dist

    contender, workload, folder, store = pipe.recv()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", store=dist.FileStore(str(store), ranks), rank=rank, world_size=ranks)
    step = contender(workload, folder)
    while True:
        steps = pipe.recv()
        dist.barrier()
        start = time.perf_counter()
        losses = [step(n) for n in steps]
        pipe.send((time.perf_counter() - start, losses[0], peak_resident_mib()))


def main() -> None:
    # Die with the harness, even if it is killed while this rank waits in a collective.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # Before torch is imported, so that all its threads inherit it: a woken gloo thread then does not preempt compute.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    sys.modules["triton"] = None  # only our tests install it, and a peer that found it would pay for it in memory
    serve(Connection(int(sys.argv[1])))


if __name__ == "__main__":
    main()
