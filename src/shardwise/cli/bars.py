"""A progress bar that leaves no trace: on standard output if that is a terminal, else on standard error if that is."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from shardwise.cli.terminal import console


class Bar:
    """Without a total it only shows that work goes on, and for how long."""

    def __init__(self, words: str = "", total: float | None = None) -> None:
        screen = console if console.is_terminal else Console(stderr=True)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=screen,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,  # which may be a pipe
            disable=console.quiet or not screen.is_terminal,
        )
        self._task = self._progress.add_task(words, total=total)

    def advance(self, amount: float = 1) -> None:
        self._progress.advance(self._task, amount)

    def show(self, done: float | None = None, words: str | None = None, total: float | None = None) -> None:
        self._progress.update(self._task, completed=done, description=words, total=total)

    def start(self) -> None:
        self._progress.start()

    def stop(self) -> None:
        self._progress.stop()


@contextmanager
def working(words: str, total: float | None = None) -> Iterator[Bar]:
    (bar := Bar(words, total)).start()
    try:
        yield bar
    finally:
        bar.stop()
