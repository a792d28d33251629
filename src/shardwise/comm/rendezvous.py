"""What ranks tell each other through the job's store, before they have a process group."""

import json
import time
from typing import Any

POLL_S = 0.05


def share(store: Any, topic: str, rank: int, ranks: int, value: object) -> list[Any]:
    """Every rank's value, as JSON gives it back. The first rank gathers them, so the others poll for one key."""
    store.set(f"{topic}/{rank}", json.dumps(value))
    if rank == 0:
        _wait(store, keys := [f"{topic}/{each}" for each in range(ranks)])
        store.set(topic, b"[" + b",".join(store.multi_get(keys)) + b"]")
    _wait(store, [topic])
    return list(json.loads(store.get(topic)))


def _wait(store: Any, keys: list[str]) -> None:
    """With no limit of its own: the job's watch names a rank that never comes."""
    pause = 0.001
    while not store.check(keys):
        time.sleep(pause := min(2 * pause, POLL_S))
