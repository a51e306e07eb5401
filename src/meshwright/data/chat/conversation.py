"""A record with `messages`, ShareGPT's `conversations`, or `prompt` and `completion`, in the one form of templates."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from meshwright.data.chat.template import Message, Unusable
from meshwright.data.read.documents import read_records
from meshwright.data.read.records import CONVERSATION_FORMS, ONE_KIND, conversation_form, half_a_pair
from meshwright.errors import InputError

ASSISTANT = "assistant"
_LISTS = ("tools", "documents")
FIELDS = (*(name for form in CONVERSATION_FORMS for name in form), *_LISTS, "system", "chat_template_kwargs")
"""Of a record. Any other is passed over, like a text's other columns."""
_SHARE_GPT = {"from": "role", "value": "content"}
_ROLES = {
    **{role: role for role in ("system", "developer", "user", ASSISTANT, "tool", "function", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), ASSISTANT),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}
USUAL_ROLES = frozenset(_ROLES.values())
CHAT_TEXT_FIELDS = ("text", "messages", "conversations")
"""The values of data.text_field that go with conversations: the default, and two that pass over a field `text`."""
READ_AS_TEXT = (
    "is not read as conversations. Their first record has `messages`, `conversations`, or `prompt` and `completion`, "
    "and not the text field."
)


class Conversation(NamedTuple):
    messages: list[Message]
    variables: dict[str, Any]
    """What else the template is given, such as `tools`."""


def first_fields(files: Sequence[Path], text_field: str) -> Mapping[str, Any]:
    """Of the first record, which decides what a source holds. A fault is left to the reader that follows."""
    with suppress(InputError):
        for file in files:
            for record in read_records(file, (text_field, *FIELDS), text_field, lambda _: None):
                return record.fields
    return {}


def holds_conversations(files: Sequence[Path], text_field: str) -> bool:
    fields = first_fields(files, text_field)
    return bool(conversation_form(fields)) and not isinstance(fields.get(text_field), str)


def conversation_of(fields: Mapping[str, Any]) -> Conversation:
    if not (form := conversation_form(fields)):
        raise Unusable(f"It has no `messages`, no `conversations`, and no `prompt` with `completion`. {ONE_KIND}")
    json.dumps(fields, default=_refuse_value)
    if len(form) == 1:
        listed = _objects(fields[form[0]], form[0])
    elif fields["completion"] == "":
        raise Unusable("Its completion is empty, so it has nothing to teach. Mend or remove it")
    else:
        listed = [*_side(fields, "prompt", "user"), *_side(fields, "completion", ASSISTANT)]
    messages = [_message(each, number) for number, each in enumerate(listed, 1)]
    if not any(message["role"] == ASSISTANT for message in messages):
        raise Unusable("It has no turn of the assistant, so none of its tokens would count. Mend or remove it")
    if (system := fields.get("system")) and _message({"role": "system", "content": system}, 0) != messages[0]:
        if messages[0]["role"] == "system":
            raise Unusable("It has both the field `system` and another system message. Keep one")
        messages.insert(0, {"role": "system", "content": system})
    variables = _parsed(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise Unusable("The field `chat_template_kwargs` must be an object")
    lists = {name: _objects(_parsed(fields.get(name) or None, name) or [], name) for name in _LISTS}
    conversation = Conversation(messages, variables | {name: held for name, held in lists.items() if held})
    try:
        json.dumps(conversation, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise Unusable(half_a_pair(error)) from error
    return conversation


def _refuse_value(value: object) -> NoReturn:
    """A table can hold what JSON cannot."""
    what = "bytes that are not valid UTF-8" if isinstance(value, bytes) else f"a {type(value).__name__}"
    raise Unusable(f"It holds {what}. Save that as text in UTF-8")


def _side(fields: Mapping[str, Any], name: str, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": fields[name]}] if isinstance(fields[name], str) else _objects(fields[name], name)


def _parsed(value: Any, name: str) -> Any:
    """A table's cell holds nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise Unusable(f"The field `{name}` holds text that is not JSON ({error}). Give objects, or JSON") from error


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    if isinstance(value := _parsed(value, name), list):
        items = [_parsed(item, name) for item in value]
        if all(isinstance(item, dict) for item in items):
            return items
    raise Unusable(f"The field `{name}` must be a list of objects")


def _message(given: Mapping[str, Any], number: int) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message:
        message = {_SHARE_GPT.get(key, key): value for key, value in message.items()}
    if not isinstance(role := message.get("role"), str) or not role.strip():
        raise Unusable(f"Message {number} has no `role`, and no `from`")
    if role == "function_call":
        return _tool_calls(message, number)
    message["role"], content = _ROLES.get(role.strip().lower(), role), message.get("content")
    if isinstance(message.get("tool_calls"), str):
        message["tool_calls"] = _objects(message["tool_calls"] or [], "tool_calls")
    if content is None and not message.get("tool_calls"):
        raise Unusable(f"Message {number} has no `content`, and no `value`")
    if isinstance(content, list):
        if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
            raise Unusable(f'Message {number} has a part that is not {{"type": "text", "text": ...}}. Remove it')
    # A tool's result may be any JSON, which its template spells.
    elif not isinstance(content, str | None) and message["role"] not in ("tool", "ipython"):
        raise Unusable(f"The content of message {number} is {json.dumps(content)[:40]}, not text. Put it in quotes")
    return message


def _tool_calls(message: Mapping[str, Any], number: int) -> Message:
    """ShareGPT gives calls a role of their own, with their JSON for the value."""
    calls = _parsed(message.get("content"), "value")
    calls = calls if isinstance(calls, list) else [calls]
    if not calls or not all(isinstance(call, dict) and "name" in call for call in calls):
        raise Unusable(f"Message {number} is a function_call, whose value must be JSON with `name` and `arguments`")
    wrapped = [{"type": "function", "function": call} for call in calls]
    return {**message, "role": ASSISTANT, "content": "", "tool_calls": wrapped}
