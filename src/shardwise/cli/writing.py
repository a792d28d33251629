"""Writing to a path that the user gave."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwise.errors import InputError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes its folder, and turns a failure into a message."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"cannot write {error.filename or path}: {error.strerror}; give another path") from None
