"""What ranks tell each other through the job's store, before they have a process group."""

import json
import math
import time
from collections.abc import Iterator
from typing import Any

from shardwise.errors import RunError

POLL_S = 0.05
# Of all ranks together: one thread serves the store, and the first rank's requests queue behind them.
POLLS_PER_S = 1000


def pauses(ranks: int) -> Iterator[None]:
    """Sleeps between its items, a little longer each time, for a loop that polls the store."""
    pause = 0.002
    while True:
        yield
        time.sleep(pause := min(2 * pause, max(POLL_S, ranks / POLLS_PER_S)))


def wait_for(store: Any, keys: list[str], ranks: int, patience_s: float = math.inf) -> None:
    """Each key ends in the rank that sets it. By default with no limit, for a job that has a watch."""
    deadline = time.monotonic() + patience_s
    for _ in pauses(ranks):
        if store.check(keys):
            return
        if time.monotonic() > deadline:
            absent = next((key for key in keys if not store.check([key])), keys[0])
            raise RunError(
                f"rank {absent.rpartition('/')[2]} has not answered in {patience_s:g} s; see what it printed"
            )


def share(store: Any, topic: str, rank: int, ranks: int, value: object, patience_s: float = math.inf) -> list[Any]:
    """Every rank's value, as JSON gives it back. The first rank gathers them, so the others poll for one key."""
    store.set(f"{topic}/{rank}", json.dumps(value))
    if rank == 0:
        wait_for(store, keys := [f"{topic}/{each}" for each in range(ranks)], 1, patience_s)
        store.set(f"all {topic}/0", b"[" + b",".join(store.multi_get(keys)) + b"]")
    wait_for(store, [f"all {topic}/0"], ranks, patience_s)
    return list(json.loads(store.get(f"all {topic}/0")))
