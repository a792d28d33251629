"""What ranks tell each other through the job's store, before they have a process group."""

import json
import time
from collections.abc import Iterator
from typing import Any

POLL_S = 0.05
POLLS_PER_S = (
    1000  # of all ranks together; one thread serves the store, and the first rank's requests queue behind them
)


def pauses(ranks: int) -> Iterator[None]:
    """Sleeps between its items, a little longer each time, for a loop that polls the store."""
    pause = 0.002
    while True:
        yield
        time.sleep(pause := min(2 * pause, max(POLL_S, ranks / POLLS_PER_S)))


def wait_for(store: Any, keys: list[str], ranks: int) -> None:
    """With no limit of its own: the job's watch names a rank that never comes."""
    next(None for _ in pauses(ranks) if store.check(keys))


def share(store: Any, topic: str, rank: int, ranks: int, value: object) -> list[Any]:
    """Every rank's value, as JSON gives it back. The first rank gathers them, so the others poll for one key."""
    store.set(f"{topic}/{rank}", json.dumps(value))
    if rank == 0:
        wait_for(store, keys := [f"{topic}/{each}" for each in range(ranks)], 1)
        store.set(topic, b"[" + b",".join(store.multi_get(keys)) + b"]")
    wait_for(store, [topic], ranks)
    return list(json.loads(store.get(topic)))
