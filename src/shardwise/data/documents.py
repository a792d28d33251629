"""What a raw file holds: texts to learn whole, or examples whose answers alone are learnt."""

import json
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.data.chat import Message, Span
from shardwise.data.records import Advance, form_of, json_records, parquet_records, text_blocks
from shardwise.data.tokenizer import Tokenizer
from shardwise.errors import InputError, either

MAX_EXAMPLE = 2**22  # characters; an example is encoded in one piece
WHAT_TEACHES = "give text, or examples with a completion or a message whose role is assistant"


class Text(NamedTuple):
    blocks: Iterable[str]


class Example(NamedTuple):
    text: str
    answers: list[Span]
    templated: bool  # a chat template has written the special tokens


class Input(NamedTuple):
    name: str
    documents: Iterable[Text | Example]


def read_documents(
    path: Path, choices: Sequence[str], tokenizer: Tokenizer, advance: Advance
) -> Iterator[Text | Example]:
    """A text file is one document, and so is each record. The first record decides which of `choices` is read."""
    if form_of(path) == "text":
        yield Text(text_blocks(path, advance))
        return
    if form_of(path) == "json":
        records = json_records(path, advance)
    else:
        records = parquet_records(path, advance, lambda columns: {*_choose(choices, columns, str(path)), "tools"})
    names: list[str] = []
    for place, fields in records:
        if not isinstance(fields, dict):
            raise InputError(f'{place} holds {_kind(fields)}, where a record such as {{"text": "..."}} belongs')
        names = names or _choose(choices, fields, place)
        try:
            document = _document(fields, names, tokenizer)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        yield document


def _choose(choices: Sequence[str], present: Collection[str], place: str) -> list[str]:
    for choice in choices:
        if all(name in present for name in choice.split("+")):
            return choice.split("+")
    raise InputError(
        f"{place} has no field {either(choices)}, only {list(present)[:20]}; name the one to read with data.fields "
        "(tokenize: --field), or a prompt and its completion as in question+answer"
    )


def _document(fields: dict[str, Any], names: list[str], tokenizer: Tokenizer) -> Text | Example:
    for name in names:
        if name not in fields:
            raise InputError(f"the field {name} of the first record is missing here; give every record the same fields")
        expected = list if name == "messages" else str | list
        if fields[name] is not None and not isinstance(fields[name], expected):
            wanted = "a list of messages" if name == "messages" else "text or a list of messages"
            raise InputError(f"the field {name} holds {_kind(fields[name])}, where {wanted} belongs")
    *prompts, answer = values = [fields[name] or "" for name in names]
    if not answer:
        return Text(())
    if fields[names[0]] is None:
        raise InputError(f"the field {names[0]} is null; give the prompt, or remove the record")
    if any(isinstance(value, list) for value in values):
        asked = [message for prompt in prompts for message in _messages(prompt, "user")]
        messages = asked + _messages(answer, "assistant")
        example = Example(*tokenizer.chat.with_answers(messages, len(asked), _tools(fields)), templated=True)
    elif prompts:
        example = Example(prompts[0] + answer, [(len(prompts[0]), len(prompts[0] + answer))], templated=False)
    else:
        return Text([_encodable(answer)])
    if len(_encodable(example.text)) > MAX_EXAMPLE:
        raise InputError(f"this example is over {MAX_EXAMPLE:,} characters; shorten or remove it")
    return example


def _messages(value: str | list[Any], role: str) -> list[Message]:
    if isinstance(value, str):
        return [{"role": role, "content": value}] if value else []
    return [_message(message, number) for number, message in enumerate(value, 1)]


def _message(given: Any, number: int) -> Message:
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if "role" not in message or not isinstance(content, str):
        raise InputError(
            f'message {number} is {reprlib.repr(given)}; write it with text, as {{"role": "user", "content": "..."}}'
        )
    if not re.fullmatch("[a-z_]+", str(message["role"])):  # the answers of an "Assistant" would go unlearnt
        raise InputError(
            f"message {number} has the role {reprlib.repr(message['role'])}; "
            "write it in small letters, as system, user, assistant or tool"
        )
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f"message {number} has the weight {reprlib.repr(message['weight'])}; use the number 0 or 1")
    return message | {"content": content}


def _tools(fields: dict[str, Any]) -> object:
    """What the assistant may call. Tables often hold the list as JSON text."""
    tools = fields.get("tools") or None
    try:
        return json.loads(tools) if isinstance(tools, str) else tools
    except (ValueError, RecursionError):
        raise InputError("the field tools holds text that is not JSON; give a list of function schemas") from None


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text holds {text[error.start]!a}, which is half of a character; remove it") from None
    return text


def _kind(value: object) -> str:
    names = {str: "text", list: "a list", dict: "a table", int: "a number", float: "a number", type(None): "null"}
    return names.get(type(value), f"a {type(value).__name__} value")
