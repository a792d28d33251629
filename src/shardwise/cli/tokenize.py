"""`shardwise tokenize`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from shardwise.errors import InputError


def tokenize(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH", help="Text, JSON Lines or Parquet files, or folders of them.")
    ],
    out: Annotated[str, typer.Option("--out", "-o", metavar="PREFIX", help="Writes PREFIX.bin and PREFIX.idx.")],
    tokenizer: Annotated[
        str, typer.Option(metavar="NAME", help="A hub id, a model folder, a tokenizer.json, or bytes.")
    ] = "bytes",
    field: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="The field to read from each record, or a prompt and its completion as in question+answer. "
            "Given again, the first that a file has.  [default: messages, prompt+completion, text]",
        ),
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(metavar="FILE", help="A Jinja file in place of the tokenizer's chat template.")
    ] = None,
    eos_id: Annotated[
        int | None,
        typer.Option(metavar="ID", min=0, max=2**24, help="The token that ends a document, if not the tokenizer's."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the files of an earlier result.")] = False,
) -> None:
    """Turn raw files into token files, ahead of training.

    It writes Megatron's .bin and .idx, and works on all cores.

    \b
    Example:
      shardwise tokenize corpus/ -o tokens/web --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from shardwise.cli.terminal import counted, fact, say
    from shardwise.config.data import Data
    from shardwise.data.documents import Input, read_documents
    from shardwise.data.megatron import Pair
    from shardwise.data.paths import RAW_FORMS, find_files
    from shardwise.data.progress import tokenizing_progress
    from shardwise.data.records import form_of
    from shardwise.data.tokenizer import named_tokenizer
    from shardwise.data.writer import locked, write_pair

    data = Data(tokenizer=tokenizer, chat_template=chat_template, eos_id=eos_id, fields=tuple(field or Data().fields))
    pair = Pair(_prefix(out))
    files = []
    for given in paths:
        if not (raw := [file for file in find_files(given) if form_of(file) in RAW_FORMS]):
            raise InputError(f"{given} holds no text, JSON Lines or Parquet; token files need no tokenizing")
        files += raw
    encoder = named_tokenizer(data)
    with locked(pair, "give another --out"):
        if not overwrite and (taken := next(filter(Path.exists, pair.files), None)):
            raise InputError(f"{taken} exists; give another --out, or add --overwrite")
        with tokenizing_progress(sum(file.stat().st_size for file in files)) as advance:
            inputs = (Input(str(file), read_documents(file, data.fields, encoder, advance)) for file in files)
            notes = write_pair(pair, inputs, encoder, allow_empty=False)

    documents = counted(notes.documents, "example" if notes.examples else "document")
    ending = f"a document ends with {encoder.decode(encoder.closing)!r}" if encoder.closing else "no end token"
    fact("read", f"{counted(len(files), 'file')} with {tokenizer} ({encoder.vocab_size:,} ids; {ending})")
    if notes.skipped:
        fact("", f"{counted(notes.skipped, 'record')} left out for having no text or no answer")
    fact("wrote", f"{counted(notes.tokens, 'token')} in {documents} to {pair.file('.bin')}")
    say("\nTo train on them:\n\n[data]")
    for key, value in (("paths", [str(pair.file(".bin"))]), ("tokenizer", tokenizer)):
        say(f"{key} = {json.dumps(value, ensure_ascii=False)}")


def _prefix(out: str) -> Path:
    from shardwise.config.files import user_path

    path = user_path(out)
    if out.endswith("/") or path.is_dir():
        raise InputError(f"--out {out} is a folder; add a name for the files, as in {path / 'tokens'}")
    return path.with_suffix("") if path.suffix in (".bin", ".idx") else path
