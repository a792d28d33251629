"""The attention segment: projections, rotation, and attention whole or tile by tile round a ring."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from shardwise.config.abilities import TILE
from shardwise.config.layout import Layout
from shardwise.plan.ledger import Held, Running
from shardwise.plan.sketch.graph import Value
from shardwise.plan.sketch.pen import Pen

WITHOUT_FLASH = 2.0  # how much slower the memory-efficient kernel is taken to be


class Tile(NamedTuple):
    queries: int
    keys: int
    causal: bool = False
    masked: bool = False


def attend(pen: Pen, layer: int, hidden: Value) -> list[Value]:
    model, heads = pen.run.model, pen.run.model.heads // pen.tp
    q, k, v = _project(pen, pen.norm(hidden, "attn_norm"))
    kv_heads = k.edge.size // (pen.tokens * model.head_dim * pen.element)
    if model.qk_norm == "head":
        q, k = pen.norm(q, "q_norm", pen.tokens * heads), pen.norm(k, "k_norm", pen.tokens * kv_heads)
    elif model.qk_norm == "whole":
        q, k = pen.norm(q, "q_norm", pen.tokens, joined=True), pen.norm(k, "k_norm", pen.tokens, joined=True)
    if model.qkv_limit:
        q, k, v = (pen.pointwise(each, saves=[each.held], passes=4) for each in (q, k, v))
    if not model.learned_positions:
        tables = pen.ledger.hold(2 * pen.tokens * model.rope_width * pen.element * pen.run.data.document_masks)
        q, k = (pen.pointwise(each, saves=[tables]) for each in (q, k))
    widest = max(model.head_dim, model.value_width)
    padded = [pen.tokens * count * widest * pen.element for count in (heads, kv_heads, kv_heads)]
    q, k, v = (pen.pointwise(x, size) if x.edge.size < size else x for x, size in zip((q, k, v), padded, strict=True))
    attended = _Attention(pen, heads, kv_heads, widest, model.layer(layer).window)(q, k, v)
    if model.value_width < widest:
        attended = pen.pointwise(attended, pen.tokens * heads * model.value_width * pen.element)
    return [pen.add(hidden, pen.scattered(pen.linear(attended, "o", pen.tokens)))]


def _project(pen: Pen, x: Value) -> list[Value]:
    model, ledger = pen.run.model, pen.ledger
    direct = ("" if model.q_rank else "q") + ("" if model.kv_rank else "kv")
    found = pen.columns(x, *direct)
    if model.q_rank:
        found = pen.columns(pen.norm(pen.linear(x, "q_down"), "q_latent_norm"), "q_up") + found
    if not model.kv_rank:
        return found
    (both,) = pen.columns(pen.norm(pen.linear(x, "kv_down"), "kv_latent_norm"), "kv_up")
    turning, both_size = pen.own * model.rope_width * pen.element, both.edge.size
    pen.gather(x.held, turning)

    def pullback(d_k: Held, d_v: Held) -> list[Held]:
        pen.scatter_sum(ledger.hold(turning * pen.tp))
        ledger.stream(2 * both_size, kernels=4)
        return [ledger.hold(both_size)]

    ledger.stream(2 * found[0].edge.size)
    k, v = pen.graph.apply([both], [ledger.hold(found[0].edge.size), both.held], pullback)
    v.edge.size = pen.tokens * model.heads // pen.tp * model.value_width * pen.element  # a view
    return [found[0], k, v]


class _Attention:
    def __init__(self, pen: Pen, heads: int, kv_heads: int, width: int, window: int) -> None:
        run = pen.run
        self.pen, self.ledger, self.width, self.window = pen, pen.ledger, width, window
        self.maps, self.length = run.micro_batch * heads, run.train.seq_len // run.layout.cp
        self.q_count, self.kv_count = (pen.tokens * each * width for each in (heads, kv_heads))
        self.dropout, self.cp = run.model.attention_dropout > 0, run.layout.cp
        self.flash = self.ledger.abilities.has_flash(width, pen.element, masked=False)

    def __call__(self, q: Value, k: Value, v: Value) -> Value:
        pen, ledger = self.pen, self.ledger
        tiled = self.cp > 1 or 0 < self.window < self.length or self.dropout or pen.run.data.document_masks
        if not (tiled or self.flash or self.kv_count == self.q_count):
            k, v = (pen.pointwise(each, self.q_count * pen.element) for each in (k, v))
            self.kv_count = self.q_count
        sizes = [count * pen.element for count in (self.q_count, self.kv_count, self.kv_count)]
        whole = Tile(self.length, self.length, causal=True)
        if tiled:
            self._ring(backward=False)
        else:
            self._fused(whole, 1, backward=False)
        out = ledger.hold(sizes[0])
        saves = q.held, k.held, v.held, out, ledger.hold(4 * self.maps * self.length)

        def pullback(d_out: Held, saved: object = saves) -> list[Held]:
            if tiled:
                self._ring(backward=True)
            else:
                self._fused(whole, 1, backward=True)
            return [ledger.hold(size) for size in sizes]

        return pen.graph.apply([q, k, v], [out], pullback)[0]

    def _fused(self, tile: Tile, count: int, backward: bool) -> None:
        ledger, products = self.ledger, 5 if backward else 2  # backward computes the scores again
        each_pair = count * products * 2 * self.maps * self.width
        flops = each_pair * tile.queries * tile.keys // (2 if tile.causal else 1)
        ledger.attention(flops, tile.keys, self.width, 1 if self.flash else WITHOUT_FLASH)

    def _unfused(self, tile: Tile, count: int, backward: bool, results: int) -> int:
        """Gives the most bytes that one tile needs, with its `results`."""
        ledger, scores, element = self.ledger, self.maps * tile.queries * tile.keys, self.pen.element
        products = 5 if backward else 2
        for rates, share in ((ledger.prices.fp32_rates, 1), (ledger.prices.rates, products - 1)):
            each = rates.product_time(tile.queries, tile.keys, self.width, scores * 4, self.maps)
            ledger.spend(count * share * each, count * share, flops=count * share * 2 * scores * self.width)
        ledger.stream(
            count * scores * ((70 if backward else 40) + 110 * self.dropout), count * (12 + 30 * self.dropout)
        )
        narrowed, by_head = scores * element * (element < 4), self.maps * tile.keys * self.width * element
        always = scores * (8 + 4 * self.dropout) + narrowed + tile.queries * tile.keys * tile.masked
        drawing = 16 * scores * self.dropout  # one tile's noise, beside the last one's mask
        return max(drawing, always + (max(narrowed + 2 * by_head, 3 * by_head + results) if backward else results))

    def _ring(self, backward: bool) -> None:
        pen, ledger, run, travels = self.pen, self.ledger, self.pen.run, self.cp > 1
        plain = not (self.window or self.dropout or run.data.document_masks)
        side = self.length if plain and self.flash else TILE
        keys_size, d_keys_size = 2 * self.kv_count * pen.element, 8 * self.kv_count * backward
        alive: dict[str, object] = {"total": ledger.hold(4 * self.q_count)}  # by the names in the real loop
        returning = Running("context", 0, 0)
        for stop in range(self.cp):
            size = keys_size * (stop + 1 < self.cp)
            arriving = ledger.launch("send", "cp", size, "context") if size else Running("context", 0, 0)
            visitors = ledger.hold(size)
            alive["arriving"] = ledger.hold(size * (stop == 0))  # the first keys are copied to be sent
            alive["d_visitors"] = ledger.hold(d_keys_size)
            for tile, count in _tiles(run.layout, pen.cp_index, stop, run.train.seq_len, side, self.window).items():
                results = (self.q_count * tile.queries + 2 * self.kv_count * tile.keys * backward) // self.length
                meanwhile = results * pen.element
                if not self.dropout and ledger.abilities.has_flash(self.width, pen.element, tile.masked):
                    self._fused(tile, count, backward)
                else:
                    meanwhile = self._unfused(tile, count, backward, meanwhile)
                ledger.stream(count * results * (pen.element + (8 if backward else 16)), count * (3 if backward else 8))
                for _ in range(min(count, 2)):
                    ledger.hold(meanwhile)
                    alive["results"] = ledger.hold(results * pen.element)
            ledger.wait(returning)
            ledger.wait(arriving)
            if backward:
                returning = ledger.launch("send", "cp", d_keys_size, "context")
                alive["earlier"] = alive["d_visitors"], ledger.hold(d_keys_size * travels)
                alive["so_far"] = ledger.hold(d_keys_size // 2 * (stop > 0))
            alive["visitors"] = visitors if size else alive.get("visitors")
        ledger.wait(returning)
        narrowed = (self.q_count + 2 * self.kv_count * backward) * pen.element * (pen.element < 4)
        ledger.hold(narrowed)
        ledger.stream(8 * self.q_count + 3 * narrowed, kernels=4)


@lru_cache(1024)
def _tiles(layout: Layout, index: int, stop: int, length: int, side: int, window: int) -> Counter[Tile]:
    """The work on the keys that are here after `stop` steps round the ring. A sample is taken to be one document."""

    def cut(place: int) -> list[range]:
        pieces = layout.positions(place % layout.cp, length)
        return [piece[start : start + side] for piece in pieces for start in range(0, len(piece), side)]

    tiles, visitors = Counter[Tile](), cut(index - stop)
    for queries in cut(index):
        earliest, latest = (max(0, each - window + 1) if window else 0 for each in (queries[0], queries[-1]))
        tiles.update(
            Tile(len(queries), len(keys), queries == keys and keys[0] >= latest, keys[0] < latest)
            for keys in visitors
            if keys[0] <= queries[-1] and keys[-1] >= earliest
        )
    return tiles
