"""Cuts causal attention into tiles that a fused kernel can take, leaving out the keys that are hidden.

A tile on the diagonal holds all the documents of its sequences. Off the diagonal, only the one document that reaches
from the keys to the queries matters, and the tile is trimmed to it. The trainer and the planner share this.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

Starts = Sequence[Sequence[int]]  # for each sequence, the positions at which its documents start, from 0


class Span(NamedTuple):
    positions: range
    row: int  # of the first, on the rank that holds them

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + len(self.positions))

    def within(self, start: int, stop: int) -> "Span":
        start = max(start, self.positions.start)
        return Span(range(start, min(stop, self.positions.stop)), self.row + start - self.positions.start)


class Tile(NamedTuple):
    sequences: range
    queries: Span
    keys: Span
    window: int = 0  # the last query sees only so many last keys, and each query before it one key earlier
    edges: tuple[int, ...] = ()  # of the documents, with the sequences end to end; none where each is one

    @property
    def causal(self) -> bool:
        return self.queries.positions == self.keys.positions

    @property
    def scores(self) -> int:
        sizes = len(self.sequences), len(self.queries.positions), len(self.keys.positions)
        return twice_the_scores(*sizes, self.causal, self.window, self.edges)


def twice_the_scores(sequences: int, queries: int, keys: int, causal: bool, window: int, edges: Sequence[int]) -> int:
    """Of one head, that are not hidden. A triangle counts as half its square."""
    if edges:
        return sum(
            twice_the_scores(1, stop - start, stop - start, causal, window, ()) for start, stop in pairwise(edges)
        )
    return sequences * ((1 if causal else 2) * queries * keys - (max(0, keys - window) ** 2 if window else 0))


def cut(pieces: Sequence[range], side: int) -> list[Span]:
    """A rank's pieces of a sequence, in spans of at most `side` positions."""
    spans, row = [], 0
    for piece in pieces:
        spans += [Span(piece[start : start + side], row + start) for start in range(0, len(piece), side)]
        row += len(piece)
    return spans


def tiles(own: Sequence[Span], visiting: Sequence[Span], window: int, starts: Starts) -> Iterator[Tile]:
    """The work of a rank's own queries on the keys that are with it."""
    for queries in own:
        first = queries.positions.start
        openings = [each[bisect_right(each, first) - 1] for each in starts]  # of the first query's document
        earliest = max(min(openings), first - window + 1 if window else 0)
        for keys in visiting:
            if keys.positions == queries.positions:
                yield _on_the_diagonal(queries, keys, window, starts)
            elif earliest < keys.positions.stop <= first:
                yield from _off_the_diagonal(queries, keys, window, starts)


def _on_the_diagonal(queries: Span, keys: Span, window: int, starts: Starts) -> Tile:
    first, length, edges = queries.positions.start, len(queries.positions), []
    for number, each in enumerate(starts):
        inner = each[bisect_right(each, first) : bisect_left(each, first + length)]
        edges += [number * length + start - first for start in (first, *inner)]
    divided = (*edges, len(starts) * length) if len(edges) > len(starts) else ()
    return Tile(range(len(starts)), queries, keys, window if window < length else 0, divided)


def _off_the_diagonal(queries: Span, keys: Span, window: int, starts: Starts) -> Iterator[Tile]:
    first, end = queries.positions.start, queries.positions.stop
    reach = window or end

    def shared(sequence: int) -> tuple[Span, Span]:
        each = starts[sequence]
        following = bisect_right(each, first)
        stop = min(each[following] if following < len(each) else end, keys.positions.stop + reach - 1)
        return queries.within(first, stop), keys.within(max(each[following - 1], first - reach + 1), end)

    for (seeing, seen), alike in groupby(range(len(starts)), shared):
        numbers = list(alike)
        if not seen.positions:
            continue
        sequences = range(numbers[0], numbers[-1] + 1)
        whole, rest = seeing.within(first, seen.positions.start + reach), seeing
        if whole == seeing or len(seeing.positions) > len(seen.positions):  # flash takes no window on such a tile
            yield Tile(sequences, whole, seen)
            rest = seeing.within(whole.positions.stop, end)
        if rest.positions:
            yield Tile(sequences, rest, seen, window=seen.positions.stop - rest.positions.stop + reach)
