"""Streams raw files: text a block at a time, and JSON Lines and Parquet a record at a time."""

import bz2
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

from shardwise.config.files import BLOCK_BYTES, decode
from shardwise.errors import InputError

MAX_LINE = 2**27  # characters of JSON that are parsed at once
_PARQUET_ROWS = 64
_UNPACKERS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_UNREADABLE = (".zst", ".zip", ".tar", ".tgz", ".npz", ".arrow", ".pt", ".pkl")
_SPACE = re.compile(r"\s*")

Advance = Callable[[int], None]  # is told of bytes on disk as they are read
Form = Literal["text", "json", "parquet", "npy", "megatron"]
_FORMS: dict[str, Form] = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".npy": "npy",
    ".bin": "megatron",
    ".idx": "megatron",
}


class Record(NamedTuple):
    place: str  # the file and its line or row
    fields: Any


def form_of(path: Path) -> Form:
    packed = path.suffix.lower() in _UNPACKERS
    suffix = (path.with_suffix("") if packed else path).suffix.lower()
    form = _FORMS.get(suffix, "text")
    if suffix in _UNREADABLE or (packed and form not in ("text", "json")):
        raise InputError(
            f"{path}: {suffix}{path.suffix * packed} files cannot be read; give text or JSON Lines (also as .gz, .bz2 "
            "or .xz), Parquet, .npy token ids or Megatron's .bin and .idx"
        )
    return form


def text_blocks(path: Path, advance: Advance) -> Iterator[str]:
    return decode(_blocks(path, advance), path)


def json_records(path: Path, advance: Advance) -> Iterator[Record]:
    lines = _lines(path, advance)
    for count, (number, line) in enumerate((number, line) for number, line in lines if line.strip()):
        if count == 0 and (line.lstrip().startswith("[") or line.strip() == "{"):
            yield from _laid_out_freely(path, chain([""] * (number - 1), [line], (rest for _, rest in lines)))
            return
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise _not_json(path, number, error) from None
        yield Record(f"{path}, line {number}", fields)


def parquet_records(path: Path, advance: Advance, choose: Callable[[Sequence[str]], set[str]]) -> Iterator[Record]:
    """Reads only the columns that `choose` picks."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{path}: reading Parquet needs pyarrow; run pip install 'shardwise[parquet]'") from None
    row, size = 0, path.stat().st_size
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=BLOCK_BYTES, pre_buffer=False) as file:
            rows, names = file.metadata.num_rows, file.schema_arrow.names
            columns = sorted(choose(names).intersection(names))
            for batch in file.iter_batches(_PARQUET_ROWS, columns=columns, use_threads=False):
                advance(size * (row + len(batch)) // rows - size * row // rows)
                for fields in batch.to_pylist():
                    row += 1
                    yield Record(f"{path}, row {row}", {name: _as_written(each) for name, each in fields.items()})
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        where = f", after row {row}" if row else ""
        raise InputError(f"{path}{where}: this is not a whole Parquet file ({error}); copy it again") from None


def _as_written(value: Any) -> Any:
    """Parquet gives every table in a column the keys of all of them, with nulls."""
    if isinstance(value, dict):
        return {key: _as_written(each) for key, each in value.items() if each is not None}
    return list(map(_as_written, value)) if isinstance(value, list) else value


def _blocks(path: Path, advance: Advance) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            stream, done = _UNPACKERS.get(path.suffix.lower(), lambda plain: plain)(file), 0
            while block := stream.read(BLOCK_BYTES):
                advance(file.tell() - done)
                done = file.tell()
                yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or f"it is cut short, or not {path.suffix} data ({error})"
        raise InputError(f"cannot read {path}: {reason}") from None


def _lines(path: Path, advance: Advance) -> Iterator[tuple[int, str]]:
    number, begun, length = 1, list[str](), 0
    for block in chain(text_blocks(path, advance), ["\n"]):
        *endings, beginning = block.split("\n")
        for ending in endings:
            line, begun, length = "".join([*begun, ending]), [], 0
            yield number, line.removeprefix("\ufeff")  # files that were joined keep their byte-order marks
            number += 1
        begun.append(beginning)
        if (length := length + len(beginning)) > MAX_LINE:
            raise InputError(
                f"{path}, line {number} is over {MAX_LINE:,} characters; write one record on each line, "
                "and give a document this long as a text file"
            )


def _laid_out_freely(path: Path, lines: Iterator[str]) -> Iterator[Record]:
    """A list of records, or records that take several lines each."""
    kept, length = [], 0
    for line in lines:
        kept.append(line)
        if (length := length + len(line) + 1) > MAX_LINE:
            raise InputError(f"{path} is JSON of over {MAX_LINE:,} characters; write one record on each line")
    text, end, count = "\n".join(kept), 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, space.end())
        except (ValueError, RecursionError) as error:
            raise _not_json(path, getattr(error, "lineno", 1), error) from None
        for fields in value if isinstance(value, list) else [value]:
            count += 1
            yield Record(f"{path}, record {count}", fields)


def _not_json(path: Path, line: int, error: Exception) -> InputError:
    reason = str(error)
    if isinstance(error, json.JSONDecodeError):
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return InputError(f"{path}, line {line}: this is not a whole JSON record ({reason}); mend or remove the line")
