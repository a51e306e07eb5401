"""What the readers of JSON and of tables share: the limits on a record, and the words for a wrong field."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

MOST_CHARS = 2**26
# Parsed, a character of brackets and numbers takes up to 30 bytes, and far longer than one of a string.
MOST_STRUCTURE_CHARS = 2**22
DEEPEST = 100
_MOST_NAMED = 10
CONVERSATION_FORMS = (("messages",), ("conversations",), ("prompt", "completion"))
ONE_KIND = "A source holds text or conversations, as its first record does. Give each kind as a source of its own"


class Record(NamedTuple):
    where: str
    """Its file, and its line or row."""
    fields: dict[str, Any]
    size: int
    """Roughly, in characters."""


def conversation_form(fields: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The fields that hold the record's conversation."""
    return next((form for form in CONVERSATION_FORMS if all(fields.get(name) is not None for name in form)), None)


def too_long() -> str:
    return f"the record is longer than the limit of {MOST_CHARS:,} characters. Split it, or save it as a text file"


def half_a_pair(error: UnicodeEncodeError) -> str:
    half = ascii(error.object[error.start]).strip("'")
    return f"the text has {half}, half of a surrogate pair. Mend or remove the record"


def field_problem(field: str, names: Sequence[str]) -> str:
    """For `names` that hold `field` not at all, or more than once."""
    if field in names:
        return f"the field {field!r} is given {names.count(field)} times. Keep one"
    listed = ", ".join(repr(name[:40]) for name in names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
    if "input_ids" in names:
        remedy = "Token ids are read from token files: save them end to end with numpy.save"
    elif conversation_form(dict.fromkeys(names, True)):
        remedy = f"The source does not begin with a sound conversation, so it is read as text. {ONE_KIND}"
    else:
        remedy = (
            "Name the one with the text in --text-field or data.text_field, or leave the file out with a glob. "
            "A conversation has `messages`, `conversations`, or `prompt` and `completion`"
        )
    return f"there is no field {field!r}{f', only {listed}' if names else ''}. {remedy}"
