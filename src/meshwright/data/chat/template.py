"""Chat templates: where they are kept, and their rendering in Jinja's sandbox, with what transformers gives them."""

import json
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from meshwright.config.files import read_json_object, read_text
from meshwright.data.read.json_records import looks_like_json
from meshwright.data.tokenize.folder import DEFAULT_TEMPLATE, TOOL_TEMPLATE, Templates, named_templates
from meshwright.errors import InputError

Message = Mapping[str, Any]
_REASONING = ("reasoning_content", "thinking", "reasoning")


class Unusable(Exception):
    """A conversation cannot be trained on. The caller adds where it stands."""


def read_templates(file: str) -> Templates:
    """Of a Jinja file, or of a JSON file with the key `chat_template`."""
    path = Path(file).expanduser()
    text = read_text(path)
    if path.suffix.lower() != ".json" and not looks_like_json(text):
        return {DEFAULT_TEMPLATE: text}
    if not (templates := named_templates(read_json_object(path).get("chat_template"), path)):
        raise InputError(f"{path} has no key `chat_template`. Give a JSON file with one, or a .jinja file.")
    return templates


def prints_date(templates: Templates) -> bool:
    return any("strftime_now" in source for source in templates.values())


class ChatTemplate:
    def __init__(self, templates: Templates, origin: str, tokens: Mapping[str, str], today: date | None) -> None:
        """`tokens` are the variables such as `eos_token`. For the template, it is always the midnight of `today`."""
        self.templates, self._origin = templates, origin
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {**tokens, "raise_exception": _refuse, "namespace": _PublicNamespace}
        # The class itself would give a template its unbound methods, which change their argument.
        sandbox.globals["dict"] = lambda *pairs, **keys: dict(*pairs, **keys)
        if today:
            sandbox.globals["strftime_now"] = lambda form: today.strftime(form)
        try:
            self._compiled = {name: sandbox.from_string(source) for name, source in templates.items()}
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{self} is not valid Jinja, on line {error.lineno}: {error.message}") from error
        except (RecursionError, SyntaxError) as error:
            raise InputError(f"{self} is nested too deeply for Jinja.") from error

    def __str__(self) -> str:
        return f"The chat template of {self._origin}"

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], prompts: bool = False) -> str:
        """With `prompts`, it ends in the generation prompt."""
        name = TOOL_TEMPLATE if "tools" in variables and TOOL_TEMPLATE in self._compiled else DEFAULT_TEMPLATE
        given = {"messages": [*map(_with_both_names, messages)], "add_generation_prompt": prompts}
        try:
            return self._compiled[name].render({"tools": None, "documents": None, **variables, **given})
        except Exception as error:  # A template can fail as any expression can.
            raise Unusable(f"{self} cannot render it ({type(error).__name__}: {error})") from error


def has_reasoning(message: Message) -> bool:
    return any(map(message.get, _REASONING)) or "</think>" in str(message.get("content"))


def _with_both_names(message: Message) -> Message:
    """Templates read a turn's reasoning under one of two names, and data sets keep it under one of three."""
    found = [message[name] for name in _REASONING if name in message]
    return {"thinking": found[0], **message, "reasoning_content": found[0]} if found else message


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **form: Any) -> str:
    """Jinja's own filter sorts the keys, and escapes for HTML."""
    return json.dumps(
        value,
        ensure_ascii=ensure_ascii,
        indent=indent,
        separators=form.get("separators"),
        sort_keys=form.get("sort_keys", False),
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` renders its body. Templates differ in what they put inside, so the mask does not go by it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _PublicNamespace(Namespace):
    """Python and Jinja call attributes such as `__html__` without asking the sandbox."""

    def __init__(self, /, *pairs: Any, **keys: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **keys).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name {name!r} in a namespace begins with an underscore")
        super().__setitem__(name, value)
