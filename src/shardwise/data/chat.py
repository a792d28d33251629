"""A model's chat template: it lays a conversation out as text, and shows which parts of that are the answers.

A template is code from whoever published the model, so it runs in Jinja's sandbox.
"""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import accumulate
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardwise.errors import InputError

Message = Mapping[str, Any]
Span = tuple[int, int]  # of characters

_MARK, _STAND_IN = "\ufdd0\ufdef", "\ufdd1\ufdef"  # Unicode reserves these for a program's own use
_WORD = re.compile("[A-Za-z0-9]+")  # what no template escapes
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(end)?)generation(?=\s*[-+]?%\})")


class ChatTemplate:
    def __init__(self, source: str, origin: str, special_tokens: Mapping[str, str]) -> None:
        self.source, self._origin = source, origin
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters.update(tojson=_to_json, marked=lambda text: f"{_MARK}{text}{_MARK}")
        sandbox.globals.update(special_tokens, raise_exception=_refuse, strftime_now=datetime.now().strftime)
        # Some templates put {% generation %} around each answer; a filter turns that into marks in the text.
        marking = _GENERATION_TAG.sub(lambda tag: tag[1] + ("filter" if tag[2] else "filter marked"), source)
        self._marks_answers = marking != source
        try:
            self._template = sandbox.from_string(marking)
        except TemplateSyntaxError as error:
            raise InputError(f"the chat template of {origin}, line {error.lineno}: {error.message}") from None
        endings = "|".join(map(re.escape, sorted(special_tokens.values(), key=len, reverse=True)))
        self._end_of_turn = re.compile(rf"\s*(?:{endings or '(?!)'}|<[^<>\s]+>)")

    def render(self, messages: Sequence[Message], generation_prompt: bool = False, tools: object = None) -> str:
        return self._render(messages, generation_prompt, tools).replace(_MARK, "")

    def with_answers(self, messages: Sequence[Message], first: int = 0, tools: object = None) -> tuple[str, list[Span]]:
        """The conversation's text, and where in it the assistant's turns lie, from message `first` on.

        As in OpenAI's format, a turn of weight 0 is there to be read, and is no answer.
        """
        parts = self._render(messages, False, tools).split(_MARK)
        text = "".join(parts)
        turns = [index for index in range(first, len(messages)) if messages[index]["role"] == "assistant"]
        if not turns:
            return text, []
        if not all(word in text for word in _WORD.findall(messages[turns[-1]]["content"])[-1:]):
            raise self._leaves_out(turns[-1])
        muted = [turn for turn in turns if messages[turn].get("weight") == 0]
        if not self._marks_answers:
            return text, [self._find_answer(text, messages, turn, tools) for turn in turns if turn not in muted]
        marks = list(accumulate(map(len, parts)))
        begin = self._find_answer(text, messages, turns[0], tools)[0] if first else 0
        unlearnt = [self._find_answer(text, messages, turn, tools) for turn in muted]
        marked = zip(marks[::2], marks[1::2], strict=False)
        return text, [span for span in marked if span[1] > begin and not _lies_in(span, unlearnt)]

    def _find_answer(self, text: str, messages: Sequence[Message], turn: int, tools: object) -> Span:
        """What the model would have to write after the generation prompt."""
        asked = self.render(messages[:turn], True, tools) if turn else None
        start = len(asked) if asked is not None and text.startswith(asked) else None
        if start is not None and text.startswith(answered := self.render(messages[: turn + 1], False, tools)):
            return start, len(answered)
        # The template writes a turn differently once others follow it. See what changes when the answer does.
        changed = [*messages[:turn], {"role": "assistant", "content": _STAND_IN}, *messages[turn + 1 :]]
        try:
            before, found, after = self.render(changed, False, tools).partition(_STAND_IN)
        except InputError:  # it insists that a result follows a call
            if asked is None or not messages[turn].get("tool_calls"):
                raise
            return self._find_call(text, messages, turn, tools)
        if not found:
            raise self._leaves_out(turn)
        start = _shared_length(text, before) if start is None else start
        end = len(text) - _shared_length(text[start:][::-1], after[::-1])
        ending = self._end_of_turn.match(text, end)
        return start, ending.end() if ending else end

    def _find_call(self, text: str, messages: Sequence[Message], turn: int, tools: object) -> Span:
        """By its wording when it is the last turn. The same call may have been made before."""
        asked, answered = self.render(messages[:turn], True, tools), self.render(messages[: turn + 1], False, tools)
        call = answered[_shared_length(asked, answered) :]
        places = [match.span() for match in re.finditer(re.escape(call), text)]
        if not call or len(places) < answered.count(call):
            raise self._leaves_out(turn)
        return places[answered.count(call) - 1]

    def _leaves_out(self, turn: int) -> InputError:
        return InputError(f"the chat template of {self._origin} leaves out message {turn + 1}; use another template")

    def _render(self, messages: Sequence[Message], generation_prompt: bool, tools: object) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=generation_prompt, tools=tools, documents=None
            )
        except Exception as error:  # a template can raise whatever its expressions do
            raise InputError(f"the chat template of {self._origin} fails on these messages: {error}") from None


def _lies_in(span: Span, others: Sequence[Span]) -> bool:
    return any(start < span[1] and span[0] < end for start, end in others)


def _shared_length(one: str, other: str) -> int:
    """How many characters two texts begin with alike."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts the keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)
