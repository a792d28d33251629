"""Documents to token ids, in order, on all cores, and in memory that does not grow with a file or a document.

A long text is encoded in pieces. A piece ends where the tokenizer itself ends a token, and the next is encoded after
some of the text before it, whose tokens are then dropped. So the ids are those of the whole text, also with
tokenizers that treat the start of a text specially.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.config.computer import usable_cores
from shardwise.data.documents import Example, Input, Text
from shardwise.data.tokenizer import Tokenizer
from shardwise.errors import InputError

PIECE = 2**16  # characters; also what a thread takes on at a time
CONTEXT = 2**8  # characters that are looked at on each side of a cut
_TRIES = 32
_DOCUMENT_COST = 64  # in characters, so that a batch of empty records ends too
_WORD_END = re.compile(r"(?<=\S)\s")


class Encoded(NamedTuple):
    input: int
    ids: NDArray[Any]  # empty for a document with nothing to learn
    labelled: NDArray[np.bool_] | None = None  # of an example
    last: bool = True  # of its document


class _Piece(NamedTuple):
    text: str
    dropped: int  # tokens at the start that belong to the piece before
    first: bool
    last: bool


_Work = list[tuple[int, _Piece | Example]]


def encode(inputs: Iterable[Input], tokenizer: Tokenizer) -> Iterator[Encoded]:
    cores = usable_cores()
    pending: deque[Future[list[Encoded]]] = deque()
    with ThreadPoolExecutor(cores) as threads:
        for batch in _batches(inputs, tokenizer):
            pending.append(threads.submit(_encode_batch, batch, tokenizer))
            if len(pending) > 2 * cores:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _batches(inputs: Iterable[Input], tokenizer: Tokenizer) -> Iterator[_Work]:
    batch, size = _Work(), 0
    holders: dict[bool, str] = {}
    for number, (name, documents) in enumerate(inputs):
        for document in documents:
            for part in _pieces(document, tokenizer) if isinstance(document, Text) else [document]:
                if part.text:
                    holders.setdefault(isinstance(part, Example), name)
                if len(holders) > 1:
                    raise InputError(
                        f"{holders[True]} holds examples for fine-tuning and {holders[False]} plain text; "
                        "tokenize the two kinds apart, and list both in data.paths"
                    )
                batch.append((number, part))
                if (size := size + len(part.text) + _DOCUMENT_COST) >= PIECE:
                    yield batch
                    batch, size = [], 0
    yield batch


def _pieces(document: Text, tokenizer: Tokenizer) -> Iterator[_Piece]:
    text, dropped, first = "", 0, True
    for block in document.blocks:
        for start in range(0, len(block), PIECE):
            text += block[start : start + PIECE]
            if len(text) > PIECE + 4 * CONTEXT:
                cut, context, context_tokens = _find_cut(text, tokenizer)
                yield _Piece(text[:cut], dropped, first, last=False)
                text, dropped, first = context + text[cut:], context_tokens, False
    yield _Piece(text, dropped, first, last=True)


def _find_cut(text: str, tokenizer: Tokenizer) -> tuple[int, str, int]:
    """A late place where what follows changes no earlier token, some text before it, and that text's tokens."""
    latest = len(text) - CONTEXT
    earliest = latest - 2 * CONTEXT
    word_ends = (match.start() for match in _WORD_END.finditer(text, earliest, latest))
    for cut in chain(islice(word_ends, _TRIES), range(latest, latest - _TRIES, -1)):
        context = text[cut - CONTEXT : cut]
        alone, followed = tokenizer.encode_bare([context, text[cut - CONTEXT : cut + CONTEXT]])
        if np.array_equal(alone, followed[: len(alone)]):
            return cut, context, len(alone)
    return latest, "", 0


def _encode_batch(batch: _Work, tokenizer: Tokenizer) -> list[Encoded]:
    plain = iter(tokenizer.encode_bare([part.text for _, part in batch if isinstance(part, _Piece)]))
    located = iter(tokenizer.encode_with_offsets([part.text for _, part in batch if isinstance(part, Example)]))
    encoded = []
    for number, part in batch:
        if isinstance(part, Example):
            encoded.append(Encoded(number, *_label(part, *next(located), tokenizer)))
            continue
        ids = next(plain)[part.dropped :]
        if part.text:
            before, after = _missing_ends(ids, tokenizer)
            ids = np.concatenate([before] * part.first + [ids] + [after] * part.last)
        encoded.append(Encoded(number, ids, last=part.last))
    return encoded


def _missing_ends(ids: NDArray[Any], tokenizer: Tokenizer) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """What goes before and after a document, unless it was laid out by hand and has that already."""
    before, after = tokenizer.opening, tokenizer.closing
    has_before, has_after = ids[: len(before)].tolist() == before, ids[len(ids) - len(after) :].tolist() == after
    return np.array([] if has_before else before, np.int32), np.array([] if has_after else after, np.int32)


def _label(
    example: Example, ids: NDArray[Any], offsets: NDArray[Any], tokenizer: Tokenizer
) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    """A token is labelled if any of its characters belongs to an answer."""
    labelled = np.zeros(len(ids), np.bool_)
    for start, end in example.answers:
        answer = np.flatnonzero((offsets[:, 0] < end) & (offsets[:, 1] > start))
        if len(answer):
            first, last = answer[0], answer[-1]
            # A turn ends where generation would stop. A template may write more after that token, or count it to the
            # next turn.
            stops = first + np.flatnonzero(np.isin(ids[first : last + 2], tokenizer.stop_ids))
            if example.templated and len(stops):
                last = max(stops[stops <= last], default=stops[-1])
            labelled[first : last + 1] = True
    if not example.templated:
        before, after = _missing_ends(ids, tokenizer)
        ids = np.concatenate([before, ids, after])
        labelled = np.concatenate([np.zeros(len(before), np.bool_), labelled, np.ones(len(after), np.bool_)])
    labelled[:1] = False  # nothing comes before it to predict it from
    return (ids, labelled) if labelled.any() else (ids[:0], None)
