"""Where the assistant's turns stand in a rendered conversation, and whether the template lost any of its fields.

Both are found by rendering the conversation again with one thing changed. Searching the text would be misled by a
message that spells a special token, and the lengths of prefixes by a template that drops earlier reasoning.
"""

import functools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from meshwright.data.chat.conversation import ASSISTANT, USUAL_ROLES, Conversation
from meshwright.data.chat.template import ChatTemplate, Message, Unusable, has_reasoning

# Letters that no filter of a template changes, and that no data holds.
_MARK = "qzxjmeshwrightmarkjxzq"
_QUESTION, _ANSWER = {"role": "user", "content": "?"}, {"role": ASSISTANT, "content": _MARK}
_LINKS = ("tool_call_id", "name")
"""They tie a tool's result to its call, which most templates do by the order alone."""
_REMEDY = "Give another template in data.chat_template or --chat-template"


class Rendered(NamedTuple):
    text: str
    turns: dict[int, range]
    """By the index of each message of the assistant, its characters: after the header, to the end of its end token."""


class _Frame(NamedTuple):
    """What a template puts around the content of the assistant's turn."""

    header: str
    """Usually the generation prompt. It is empty for a template that has none."""
    opening: str
    """After the header, so the model has to write it. Qwen3 has an empty block of reasoning here."""
    closings: list[str]
    """Each up to the end of the token that ends the turn. Some templates end an earlier turn as they end a user's."""


class TurnFinder:
    def __init__(self, template: ChatTemplate, added: Mapping[str, bool], ignored: Collection[str]) -> None:
        """`added` says of each added token's text whether it is special. The `ignored` fields may be lost."""
        self._template, self._ignored = template, ignored
        texts = sorted(filter(str.strip, added), key=len, reverse=True)
        self._added, self._special = (
            re.compile("|".join(map(re.escape, each)) or "(?!)") for each in (texts, filter(added.get, texts))
        )
        self._frame = functools.lru_cache(64)(self._find_frame)

    def render(self, conversation: Conversation) -> Rendered:
        messages, variables = conversation
        for number, message in enumerate(messages, 1):
            role = message["role"]
            if role not in USUAL_ROLES and not any(_quotes(each, role) for each in self._template.templates.values()):
                raise Unusable(f"Message {number} has the role {role!r}. Use system, user, assistant or tool")
        if not self._takes_parts:
            messages = [*map(_with_parts_joined, messages)]
        text, frame = self._template.render(messages, variables), self._frame(json.dumps(variables))
        turns = {
            index: self._find_turn(text, messages, variables, index, frame)
            for index, message in enumerate(messages)
            if message["role"] == ASSISTANT
        }
        for name, holder in self._lost_fields(text, messages, variables):
            raise Unusable(
                f"{self._template} leaves out the field `{name}` of {holder}, so the model would never see it. "
                f"{_REMEDY} or, to train without the field, name it in data.ignore_fields or --ignore-fields"
            )
        return Rendered(text, turns)

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Given a list of parts, other templates fail, print the list as Python does, or print nothing."""
        parts = [{"type": "text", "text": _MARK}]
        with suppress(Unusable):
            text = self._template.render([each | {"content": parts} for each in (_QUESTION, _ANSWER)], {})
            return text.count(_MARK) == 2 and not _quotes(text, _MARK)
        return False

    def _find_frame(self, variables_json: str) -> _Frame:
        render = functools.partial(self._template.render, variables=json.loads(variables_json))
        before, *after = render([_QUESTION, _ANSWER]).split(_MARK)
        if len(after) != 1:
            raise self._no_mask(f"it prints the content of the assistant's turn {len(after)} times")
        if not (closing := self._closing(after[0])):
            raise self._no_mask(
                f"no special token of this tokenizer ends the assistant's turn, only {after[0][:40]!r}, so the model "
                "could not learn to stop. {{ eos_token }} would do"
            )
        prompt = render([_QUESTION], prompts=True)
        unprompted = _shared(prompt, render([_QUESTION]))
        header = before[unprompted:] if prompt[unprompted:] else ""
        opening = before[len(prompt) :] if header and before.startswith(prompt) else ""
        users = self._closing(render([_QUESTION | {"content": _MARK}]).partition(_MARK)[2])
        # One token may end the answer, and the next the turn.
        closing += users * after[0].startswith(closing + users)
        return _Frame(header.removesuffix(opening), opening, [closing, users or closing])

    def _closing(self, after: str) -> str:
        """Some tokenizers do not mark their template's tokens as special."""
        end = self._special.search(after) or self._added.search(after)
        return after[: end.end()] if end else ""

    def _find_turn(
        self, text: str, messages: Sequence[Message], variables: Mapping[str, Any], index: int, frame: _Frame
    ) -> range:
        """What stands before and after a turn stays as it is when a mark takes the turn's place."""
        with suppress(Unusable, ValueError):
            marked = self._template.render([*messages[:index], _ANSWER, *messages[index + 1 :]], variables)
            before, after = marked.split(_MARK)
            before = before.removesuffix(frame.opening)
            # A header may end in an empty block of reasoning, which this turn fills.
            if frame.header and before.endswith(frame.header) and has_reasoning(messages[index]):
                before = before[: max(_shared(before, text), len(before) - len(frame.header) + 1)]
            for rest in (after[len(closing) :] for closing in frame.closings if after.startswith(closing)):
                turn = range(len(before), len(text) - len(rest))
                if turn and text.startswith(before) and text.endswith(rest):
                    return turn
        # What follows a call may depend on it, as where a result is given the name of its tool.
        if messages[index].get("tool_calls"):
            prompt = self._template.render(messages[:index], variables, prompts=True)
            through = self._template.render(messages[: index + 1], variables).rstrip()
            if text.startswith(through) and through.startswith(prompt) and through != prompt:
                return range(len(prompt), len(through))
        raise self._no_mask(f"message {index + 1} is not one stretch of its text that ends in a special token")

    def _no_mask(self, reason: str) -> Unusable:
        return Unusable(f"{self._template} gives no loss mask: {reason}. {_REMEDY}")

    def _lost_fields(
        self, text: str, messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> Iterator[tuple[str, str]]:
        """Each with what holds it. A field that a template prints only in recent turns, like reasoning, is not lost."""
        for name in ("tools", "documents"):
            others = {key: value for key, value in variables.items() if key != name}
            if name in variables and name not in self._ignored and self._renders_as(text, messages, others):
                yield name, "the record"
        holders: dict[str, list[int]] = {}
        for index, message in enumerate(messages):
            passed = ("role", *self._ignored, *(_LINKS if message["role"] in ("tool", "ipython", "function") else ()))
            for name in (name for name, value in message.items() if name not in passed and value not in ("", [], {})):
                holders.setdefault(name, []).append(index)
        marks = {index: f"{_MARK}{index}q" for index in holders.pop("content", [])}
        with suppress(Unusable):  # Then the template reads them.
            marked = [{**each, "content": marks[i]} if i in marks else each for i, each in enumerate(messages)]
            shown = self._template.render(marked, variables)
            yield from (("content", f"message {index + 1}") for index, mark in marks.items() if mark not in shown)
        for name, indices in holders.items():
            if all(self._is_lost(name, messages[: index + 1], variables) for index in reversed(indices)):
                yield name, f"message {indices[0] + 1}"

    def _is_lost(self, name: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> bool:
        """Of the last message."""
        without = {key: value for key, value in messages[-1].items() if key != name}
        return self._renders_as(self._template.render(messages, variables), [*messages[:-1], without], variables)

    def _renders_as(self, text: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> bool:
        with suppress(Unusable):
            return self._template.render(messages, variables) == text
        return False


def _shared(one: str, other: str) -> int:
    """The length of their common prefix."""
    return len(one) if other.startswith(one) else len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _quotes(text: str, word: str) -> bool:
    return f"'{word}'" in text or f'"{word}"' in text


def _with_parts_joined(message: Message) -> Message:
    parts = message.get("content")
    return {**message, "content": "".join(part["text"] for part in parts)} if isinstance(parts, list) else message
