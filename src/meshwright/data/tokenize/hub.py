"""The tokenizer of a Hugging Face folder: its tokenizer.json, with what tokenizer_config.json says applied."""

import copy
import dataclasses
import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import tokenizers
import xxhash

from meshwright.config.files import read_text
from meshwright.data.tokenize import auto
from meshwright.data.tokenize.base import Tokenizer
from meshwright.data.tokenize.folder import (
    DEFINITION,
    SPLITTING_KEY,
    Splitting,
    Templates,
    TokenizerFolder,
    write_files,
)
from meshwright.errors import InputError
from meshwright.notices import Note

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class HubTokenizer(Tokenizer):
    def __init__(self, folder: TokenizerFolder, known_as: str | None = None) -> None:
        """The first release applied little of the config. A run of it, which names that fingerprint, goes on so."""
        self._source, self._is_converted = folder, DEFINITION not in folder.files
        if self._is_converted:
            definition, config = auto.convert(folder)
            folder = dataclasses.replace(folder, files=folder.files | {DEFINITION: definition.encode()}, config=config)
        else:
            definition = read_text(folder.path / DEFINITION)
        self.folder = folder
        self._changes: dict[str, Any] = {}
        """What the config makes otherwise than tokenizer.json has it, by its key."""
        self._unheeded: list[str] = []
        try:
            self._backend = _build_backend(definition, folder.config)
            self.own_end_id = self._find_end_id()
            self._is_end_new = self.own_end_id is None
            identity = [definition, folder.config.get("added_tokens_decoder"), self.own_end_id]
            self.fingerprint = self.plain_fingerprint = _digest(identity)
            if known_as != self.fingerprint:
                self._apply_config()
                self.own_end_id = self._find_end_id()
            self.prefix, self._whole_suffix = self._template()
        except InputError:
            raise
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise InputError(
                f"Cannot load the tokenizer in {folder.path}: {error}. Download its files again, or upgrade "
                "`tokenizers`."
            ) from error
        if self._changes:
            self.fingerprint = _digest([*identity, self._changes])
        self._suffix = self._whole_suffix[:-1] if self._whole_suffix[-1:] == [self.own_end_id] else self._whole_suffix
        self.pad_id = self._id_of("pad_token")
        self.vocab_size = max(0, *self._backend.get_vocab().values(), *self.prefix, *self._suffix) + 1

    def _apply_config(self) -> None:
        backend, folder = self._backend, self.folder
        present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        for token, replaces in _listed_tokens(folder):
            known = present.get(token.content)
            if known is None or (replaces and _flags(known) != _flags(token)):
                backend.add_tokens([token])
                present[token.content] = token
                self._changes.setdefault("added_tokens", []).append([token.content, _flags(token)])
        if folder.config.get("split_special_tokens"):
            backend.encode_special_tokens = self._changes["split_special_tokens"] = True
        space, splitter = folder.config.get("add_prefix_space"), backend.pre_tokenizer
        if isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel) and space is (not splitter.add_prefix_space):
            splitter.add_prefix_space = self._changes["add_prefix_space"] = space
        prefix, suffix = self._template()
        wanted = self._with("bos", prefix), self._with("eos", suffix)
        if wanted != (prefix, suffix):
            before, after = ([f"#{each}" for each in ids] for ids in wanted)
            backend.post_processor = tokenizers.processors.TemplateProcessing(
                single=[*before, "$A", *after],
                pair=[*before, "$A", *after, *(f"{each}:1" for each in (*before, "$B", *after))],
                special_tokens=[
                    {"id": f"#{each}", "ids": [each], "tokens": [backend.id_to_token(each)]}
                    for each in {*wanted[0], *wanted[1]}
                ],
            )

    def _with(self, kind: str, ids: list[int]) -> list[int]:
        """One side of the template, after `add_bos_token` or `add_eos_token`."""
        wanted, token = self.folder.config.get(key := f"add_{kind}_token"), self._id_of(f"{kind}_token")
        if not isinstance(wanted, bool) or token is None or wanted == (token in ids):
            return ids
        if not self.folder.obeys_template_keys:
            self._unheeded.append(f"{key}={json.dumps(wanted)}")
            return ids
        self._changes[key] = wanted
        others = [each for each in ids if each != token]
        return others if not wanted else [token, *others] if kind == "bos" else [*others, token]

    def _id_of(self, key: str) -> int | None:
        return None if (text := self.folder.special(key)) is None else self._backend.token_to_id(text)

    def _find_end_id(self) -> int | None:
        if self.folder.special("eos_token"):
            return self._id_of("eos_token")
        ids = self.folder.model_config.get("eos_token_id")
        end_id = ids[0] if isinstance(ids, list) and ids else ids
        return end_id if isinstance(end_id, int) and self.token(end_id) is not None else None

    def _template(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer adds before and after a text."""
        encoding = self._backend.encode(f"{self._backend.id_to_token(self.own_end_id or 0)}a")
        inside = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return encoding.ids[: inside[0]], encoding.ids[inside[-1] + 1 :]

    @cached_property
    def content(self) -> str:
        parts = json.loads(self._backend.to_str())
        deciding = [_essence(parts[key]) for key in ("normalizer", "pre_tokenizer", "added_tokens")]
        model = {key: value for key, value in parts["model"].items() if value}
        return _digest([deciding, model, self.prefix, self._suffix, self._backend.encode_special_tokens])

    def __str__(self) -> str:
        return f"The tokenizer in {self.folder.path}"

    def review(self, texts: Sequence[str]) -> list[Note]:
        notes, source = [Note(doubt, True) for doubt in self._doubts()], self._source
        if self._is_converted:
            found = auto.compare_with_sentencepiece(source, self._backend, texts) if source.sentencepiece else None
        else:
            special = [token for token in map(source.special, _NAMED_TOKENS) if token]
            found = auto.compare(self._as_saved(), self._backend, texts, special) if source.has_family else None
        return [*notes, found] if found else notes

    def _doubts(self) -> Iterator[str]:
        source = self._source
        if overruled := [f"{key}={json.dumps(self._changes[key])}" for key in self._changes if key.startswith("add_")]:
            yield (
                f"In {source.path}, tokenizer_config.json has {' and '.join(overruled)}, and {DEFINITION} says "
                "otherwise. The config is followed, as by transformers 4. Version 5 may not follow it."
            )
        if self._unheeded:
            yield (
                f"In {source.path}, tokenizer_config.json has {' and '.join(self._unheeded)}, which transformers does "
                f"not apply to this class of tokenizer. Nor is it applied here: the template in {DEFINITION} stands."
            )
        if source.config.get("auto_map"):
            yield f"{source.path} names code for its tokenizer. That is never run, and may give other ids."
        if (named := source.special("eos_token")) and self._is_end_new and self.chosen_end_id is None:
            yield f"The eos_token {named!r} is not in the vocabulary of {source.path}, and gets the id {self.end_id}."
        if self._is_converted and not source.has_family:
            yield (
                f"{source.path} does not say which family its tokenizer is of. It is read as a "
                f"{self.folder.config['tokenizer_class']}, which puts {list(self.prefix) or 'no BOS token'} before a "
                "document. If that is wrong, add the model's tokenizer_config.json."
            )

    def token(self, token_id: int) -> str | None:
        return self._backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None

    def is_special(self, token_id: int) -> bool:
        return token_id in self._backend.get_added_tokens_decoder() or super().is_special(token_id)

    def _encode_plain(self, texts: list[str]) -> Iterable["array[int]"]:
        try:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            raise InputError(f"{self} cannot encode this text ({error}). Use another, or `bytes`.") from error
        return (array("I", encoding.ids) for encoding in encodings)

    def encode_with_ends(self, text: str) -> tuple[list[int], list[int]]:
        """The ids of a text, with nothing added, and the character before which each ends."""
        try:
            # Unlike `encode`, this releases the interpreter's lock.
            [encoding] = self._backend.encode_batch([text], add_special_tokens=False)
        except Exception as error:
            raise InputError(f"{self} cannot encode this text ({error}). Use another.") from error
        return encoding.ids, [end for _, end in encoding.offsets]

    def added_tokens(self) -> dict[str, bool]:
        """By its text, whether each is special."""
        added = self._backend.get_added_tokens_decoder().items()
        return {token.content: token.special or number == self.own_end_id for number, token in added}

    def for_conversations(self) -> tuple[Self, Splitting]:
        """A tuned model is prompted through `apply_chat_template`, so its text is split as transformers splits it."""
        if not isinstance(splitting := self.folder.config.get(SPLITTING_KEY), dict):
            is_rebuilt = self._source.has_family and not self._is_converted
            splitting = auto.splitting(self._as_saved(), self._backend) if is_rebuilt else {}
        other = copy.copy(self)
        try:
            other._backend = auto.resplit(self._backend, splitting) if splitting else self._backend
        except Exception as error:
            raise InputError(f"{self} has a {SPLITTING_KEY} that cannot be used ({error}). Remove that key.") from error
        return other, splitting

    def with_templates(self, templates: Templates, splitting: Splitting, fingerprint: str) -> Self:
        """A copy that is saved with those chat templates."""
        other = copy.copy(self)
        other.folder, other.fingerprint = self.folder.with_templates(templates, splitting), fingerprint
        return other

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def _as_saved(self) -> TokenizerFolder:
        """transformers 4 takes the template from the config and 5 from tokenizer.json, so the two must agree."""
        changed = {DEFINITION: self._backend.to_str().encode()} if self._changes else {}
        return dataclasses.replace(self.folder, files=self.folder.files | changed)

    def save(self, folder: Path) -> None:
        saved = self._as_saved()
        config = saved.portable_config()
        if self.own_end_id is not None:
            config["eos_token"] = config.get("eos_token") or self.token(self.own_end_id)
        for kind, ids in (("bos", self.prefix), ("eos", self._whole_suffix)):
            key, token = f"add_{kind}_token", self._id_of(f"{kind}_token")
            if token is not None and (key in config or saved.obeys_template_keys):
                config[key] = token in ids
        write_files(folder, saved.files, config)


def _build_backend(definition: str, config: dict[str, Any]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(definition)
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None  # It is unseeded, so each machine would make other tokens.
    for token in _decoder_tokens(config):
        if backend.token_to_id(token.content) is None:
            backend.add_tokens([token])
    return backend


def _decoder_tokens(config: dict[str, Any]) -> list[tokenizers.AddedToken]:
    listed = sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0]))
    return [_added(token) for _, token in listed]


def _listed_tokens(folder: TokenizerFolder) -> Iterator[tuple[tokenizers.AddedToken, bool]]:
    """All that transformers adds, in its order, and whether each replaces the flags that tokenizer.json gives it."""
    yield from ((token, True) for token in _decoder_tokens(folder.config))
    # Folders from before `added_tokens_decoder` keep them in two files of their own.
    is_old = "added_tokens_decoder" not in folder.config
    config = folder.config | (folder.special_tokens_map if is_old else {})
    special = [config.get(key) for key in _NAMED_TOKENS]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        special += more.values() if isinstance(more := config.get(key) or [], dict) else more
    named = {token.content: token for token in (_added(each, special=True) for each in special if each)}
    for text in sorted(folder.added_tokens if is_old else (), key=folder.added_tokens.__getitem__):
        yield named.get(text) or _added(text), False
    yield from ((token, False) for token in named.values())


def _added(token: Any, **flags: bool) -> tokenizers.AddedToken:
    fields = token if isinstance(token, dict) else {"content": token}
    return tokenizers.AddedToken(
        fields["content"], **{key: fields[key] for key in _TOKEN_FLAGS if key in fields} | flags
    )


def _flags(token: tokenizers.AddedToken) -> list[bool]:
    """Those that decide where it is found."""
    return [getattr(token, key) for key in _TOKEN_FLAGS[:-1]]


def _essence(part: Any) -> Any:
    """Without what decides no id, and without a switch that is off, which a later `tokenizers` may add."""
    if isinstance(part, dict):
        return {key: _essence(value) for key, value in part.items() if value and key not in ("trim_offsets", "special")}
    return [_essence(each) for each in part] if isinstance(part, list) else part


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())
