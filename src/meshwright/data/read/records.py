"""What the readers of JSON and of tables share: the limits on a record, and the words for a wrong field."""

from collections.abc import Sequence

MOST_CHARS = 2**26
# Parsed, a character of brackets and numbers takes up to 30 bytes, and far longer than one of a string.
MOST_STRUCTURE_CHARS = 2**22
DEEPEST = 100
_MOST_NAMED = 10


def too_long() -> str:
    return f"the record is longer than the limit of {MOST_CHARS:,} characters. Split it, or save it as a text file"


def field_problem(field: str, names: Sequence[str]) -> str:
    """For `names` that hold `field` not at all, or more than once."""
    if field in names:
        return f"the field {field!r} is given {names.count(field)} times. Keep one"
    listed = ", ".join(repr(name[:40]) for name in names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
    return f"there is no field {field!r}{f', only {listed}' if names else ''}. " + (
        "Token ids are read from token files: save them end to end with numpy.save"
        if "input_ids" in names
        else "Name the one with the text in --text-field or data.text_field, or leave the file out with a glob"
    )
