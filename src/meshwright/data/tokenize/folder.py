"""The files of a Hugging Face tokenizer: what they say, and their copy in a trained model's folder."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from meshwright.config.files import read_json_object, read_text
from meshwright.errors import InputError

DEFINITION, CONFIG = "tokenizer.json", "tokenizer_config.json"
_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tokenizer.model.v*")
_OTHER_VOCABULARIES = ("vocab.json", "vocab.txt", "tekken.json", "tiktoken.model", "*.tiktoken")
VOCABULARY_FILES = (DEFINITION, *_SENTENCEPIECE_FILES, *_OTHER_VOCABULARIES)
_COPIED_FILES = (
    *VOCABULARY_FILES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
TOKENIZER_FILES = (*_COPIED_FILES, CONFIG, "config.json")
GENERIC_CLASS = "PreTrainedTokenizerFast"
"""The class of transformers, in versions 4 and 5, that takes tokenizer.json as it is."""
_NO_CLASS = (None, "", GENERIC_CLASS, "TokenizersBackend", "PreTrainedTokenizer", "PythonBackend")
Templates = dict[str, str]
"""The Jinja source of chat templates, by name."""
Splitting = dict[str, Any]
"""A normalizer and a pre-tokenizer that conversations get in place of tokenizer.json's, or nothing."""
SPLITTING_KEY = "meshwright_chat_splitting"
"""In the tokenizer_config.json of a run, so that its conversations keep their ids whatever is installed later."""
DEFAULT_TEMPLATE, TOOL_TEMPLATE = "default", "tool_use"
# transformers chooses no other by itself.
_TEMPLATE_FILES = {DEFAULT_TEMPLATE: "chat_template.jinja", TOOL_TEMPLATE: "additional_chat_templates/tool_use.jinja"}
_PROCESSORS_TEMPLATE = "chat_template.json"


def named_templates(value: Any, path: Path) -> Templates:
    """From the value of a key `chat_template`."""
    if isinstance(value, list) and all(isinstance(each, dict) for each in value):
        value = {str(each.get("name")): each.get("template") for each in value}
    named = value if isinstance(value, dict) else {DEFAULT_TEMPLATE: value} if value else {}
    if not all(isinstance(source, str) for source in named.values()):
        raise InputError(f"In {path}, chat_template must be text, or a list of objects with `name` and `template`.")
    # Jinja reads every line end as LF, and so does `read_text` in a copy of the template.
    return {name: re.sub(r"\r\n?", "\n", named[name]) for name in _TEMPLATE_FILES if name in named}


def has_tokenizer(folder: Path) -> bool:
    """Whether the folder holds a tokenizer of any kind, even one that cannot be loaded."""
    return any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES)


@dataclass(frozen=True)
class TokenizerFolder:
    path: Path
    files: dict[str, bytes]
    """Held in memory, since a run saves them days after it read them."""
    config: dict[str, Any]
    special_tokens_map: dict[str, Any]
    added_tokens: dict[str, Any]
    model_config: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            paths = [path for pattern in _COPIED_FILES for path in sorted(folder.glob(pattern)) if not path.is_dir()]
            files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
        described = (folder / name for name in (CONFIG, "special_tokens_map.json", "added_tokens.json", "config.json"))
        return cls(folder, files, *(read_json_object(path) if path.exists() else {} for path in described))

    @property
    def has_family(self) -> bool:
        """Whether the files lead transformers to a class with rules of its own."""
        name = self.config.get("tokenizer_class") or self.model_config.get("tokenizer_class")
        return name not in _NO_CLASS or bool(self.model_config.get("model_type"))

    @property
    def obeys_template_keys(self) -> bool:
        """Whether transformers 4 follows `add_bos_token` and `add_eos_token` for it, as only some classes do."""
        family = self.config.get("tokenizer_class") or self.model_config.get("model_type")
        return bool(re.search(r"(?i)llama|mistral|phi3|gemma|gpt_?neox|cohere", str(family)))

    @property
    def sentencepiece(self) -> str | None:
        """The name of its SentencePiece model."""
        return next((name for name in self.files if any(map(Path(name).match, _SENTENCEPIECE_FILES))), None)

    def special(self, key: str) -> str | None:
        """The text of a token such as `eos_token`."""
        token = self.config.get(key) or self.special_tokens_map.get(key)
        return str(token.get("content") if isinstance(token, dict) else token) if token else None

    def named_tokens(self) -> dict[str, str]:
        """The text of each token that a chat template may name, such as `bos_token`."""
        extra = self.config.get("extra_special_tokens")
        named = self.special_tokens_map | {key: token for key, token in self.config.items() if token}
        named |= extra if isinstance(extra, dict) else {}
        texts = {key: token.get("content") if isinstance(token, dict) else token for key, token in named.items()}
        return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}

    def chat_templates(self) -> Templates:
        """Jinja files come first, as in transformers."""
        if found := {name: read_text(self.path / f) for name, f in _TEMPLATE_FILES.items() if f in self.files}:
            return found
        if "chat_template" not in self.config and _PROCESSORS_TEMPLATE in self.files:
            path = self.path / _PROCESSORS_TEMPLATE
            return named_templates(read_json_object(path).get("chat_template"), path)
        return named_templates(self.config.get("chat_template"), self.path / CONFIG)

    def with_templates(self, templates: Templates, splitting: Splitting) -> Self:
        """To be saved with those chat templates, and with none that could be taken in their place."""
        files = {name: held for name, held in self.files.items() if name not in _TEMPLATE_FILES.values()}
        files.pop(_PROCESSORS_TEMPLATE, None)
        files |= {_TEMPLATE_FILES[name]: source.encode() for name, source in templates.items()}
        config = self.config | {SPLITTING_KEY: splitting}
        if named_templates(config.get("chat_template"), self.path / CONFIG) != templates:
            config.pop("chat_template", None)
        return replace(self, files=files, config=config)

    def portable_config(self) -> dict[str, Any]:
        """tokenizer_config.json without its code, and spelled so that transformers 4 reads what 5 wrote."""
        config = dict(self.config)
        # With no class, transformers picks one by the model's type.
        if config.pop("auto_map", None) or config.get("tokenizer_class") in _NO_CLASS:
            config["tokenizer_class"] = GENERIC_CLASS
        if config["tokenizer_class"] == GENERIC_CLASS:
            config.setdefault("model_input_names", ["input_ids", "attention_mask"])
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        return config


def write_files(folder: Path, files: dict[str, bytes], config: dict[str, Any]) -> None:
    for name, content in (files | ({CONFIG: json.dumps(config, indent=2).encode()} if config else {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
