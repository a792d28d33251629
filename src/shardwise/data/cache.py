"""Raw files are tokenized once. An entry is a Megatron pair, named by a digest of all that its tokens depend on.

Any number of processes may ask for one entry at once: the first writes it while the others wait.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from shardwise.config.data import Data
from shardwise.config.files import cache_folder, user_path
from shardwise.data.documents import Input
from shardwise.data.megatron import FORMAT, Pair
from shardwise.data.tokenizer import Tokenizer, digest
from shardwise.data.tokens import Tokens
from shardwise.data.writer import locked, write_pair
from shardwise.errors import InputError

REVISION = 2  # goes up when the same files would now give other tokens


class Cache:
    def __init__(self, data: Data, tokenizer: Tokenizer) -> None:
        root = user_path(data.cache) if data.cache else cache_folder()
        self._folder, self._tokenizer = root / f"tokens-{FORMAT}", tokenizer
        self.skipped = 0  # records with nothing to learn from, in the entries given so far

    def tokens(self, key: object, inputs: Sequence[Input]) -> list[Tokens]:
        """The tokens of each input, which is read only if there is no entry for `key`."""
        pair = Pair(self._folder / digest([REVISION, self._tokenizer.fingerprint, key]))
        with suppress(InputError):  # missing or damaged
            return self._read(pair, inputs)
        with locked(pair, "set data.cache to another folder"):
            with suppress(InputError):
                return self._read(pair, inputs)
            write_pair(pair, inputs, self._tokenizer)
            return self._read(pair, inputs)

    def _read(self, pair: Pair, inputs: Sequence[Input]) -> list[Tokens]:
        stretches, notes = pair.read(), pair.notes()
        if notes is None:
            raise InputError(f"{pair.prefix} has lost its notes")
        self.skipped += notes.skipped
        counts = notes.tokens_by_input
        return [
            replace(whole[end - count : end], name=name, vocabulary=self._tokenizer.vocabulary)
            for whole in stretches
            for (name, _), count, end in zip(inputs, counts, accumulate(counts), strict=False)
        ]


def stamp(path: Path) -> tuple[object, ...]:
    """Changes when the file does. The time of its last change of status catches a copy that keeps the old date."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
