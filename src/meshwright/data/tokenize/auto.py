"""Other libraries' reading of a tokenizer's folder: to convert one that has no tokenizer.json, and to compare."""

import importlib.util
import json
import re
import tempfile
from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import tokenizers

from meshwright.config.imports import describe_error
from meshwright.data.tokenize.folder import DEFINITION, GENERIC_CLASS, Splitting, TokenizerFolder, write_files
from meshwright.errors import InputError
from meshwright.notices import Note

_INSTALL = "pip install 'meshwright[transformers]'"
# What tokenizers are known to treat differently: runs of white space, digits, case, composed characters.
_PROBES = (
    "The tide lifts a boat.",
    " It's 1,234,567.89  or   2\tthere,\n\n  DON'T\r\nsay \"McDonald's\"!  ",
    "caf\u00e9 cafe\u0301 \ufb01ne \uff21 \u6570\u636e\u3002\u0645\u0631\u062d\u0628\u0627 \U0001f642 x\u00a0y",
    "def f(x):\n    return x[0] // 10**2\n",
)
_SHOWN = 4
_SPLITTING = ("normalizer", "pre_tokenizer")
_Spell = Callable[[int], str | None]
_TIKTOKEN = (
    "A file of tiktoken, such as Llama 3's tokenizer.model, has neither the rule that splits text nor the special "
    f"tokens. Give the model's Hugging Face folder, with its {DEFINITION}."
)


def convert(folder: TokenizerFolder) -> tuple[str, dict[str, Any]]:
    """The tokenizer.json and the tokenizer_config.json that transformers makes of the folder's other files."""
    held = ", ".join(folder.files)
    for package in ("transformers", *["sentencepiece"] * bool(folder.sentencepiece)):
        if importlib.util.find_spec(package) is None:
            raise InputError(f"{folder.path} has no {DEFINITION}, and converting {held} needs {package}: {_INSTALL}.")
    if folder.sentencepiece:
        _sentencepiece(folder)
    elif any("tiktoken" in name for name in folder.files):
        raise InputError(f"{folder.path} holds {held}. {_TIKTOKEN}")
    elif "vocab.json" in folder.files and "merges.txt" not in folder.files:
        raise InputError(f"{folder.path} has a vocab.json and no merges.txt. Download that too.")
    try:
        theirs = _load(folder)
        backend = theirs.backend_tokenizer
        if not backend.get_vocab_size(with_added_tokens=False) > len(theirs.all_special_ids):
            raise ValueError(f"{type(theirs).__name__} finds no vocabulary in them")
    except Exception as error:  # Each class fails in its own way.
        raise InputError(
            f"transformers cannot convert {held} in {folder.path} ({describe_error(error)}). Mend that, "
            "or tokenize the text with the model's own library, and give the ids as .npy."
        ) from error
    named = {key: str(token) for key, token in theirs.special_tokens_map.items() if key.endswith("_token")}
    return backend.to_str(), folder.config | named | {"tokenizer_class": type(theirs).__name__}


def _sentencepiece(folder: TokenizerFolder) -> Any:
    import sentencepiece

    try:
        return sentencepiece.SentencePieceProcessor(model_proto=folder.files[folder.sentencepiece or ""] or b"\0")
    except RuntimeError as error:
        raise InputError(
            f"{folder.path}/{folder.sentencepiece} is cut short, or no SentencePiece model. {_TIKTOKEN}"
        ) from error


def _load(folder: TokenizerFolder) -> Any:
    """From a copy of the tokenizer's files alone, less every key that could name code."""
    import transformers

    config = {key: value for key, value in folder.config.items() if not key.endswith(("auto_map", "_file", "_files"))}
    model = {key: folder.model_config[key] for key in ("model_type", "tokenizer_class") if key in folder.model_config}
    if not (config.get("tokenizer_class") or model):
        config["tokenizer_class"] = GENERIC_CLASS if DEFINITION in folder.files else _usual_class(folder)
    if model.get("model_type") not in transformers.CONFIG_MAPPING:
        model.pop("model_type", None)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with tempfile.TemporaryDirectory() as copy:
            # Mistral puts a version after the name.
            files = {re.sub(r"\.model\.v.*", ".model", name): content for name, content in folder.files.items()}
            write_files(Path(copy), files | folder.files | {"config.json": json.dumps(model).encode()}, config)
            return transformers.AutoTokenizer.from_pretrained(copy, trust_remote_code=False, mistral_format=False)
    finally:
        transformers.logging.set_verbosity(verbosity)


def _usual_class(folder: TokenizerFolder) -> str:
    """For a vocabulary that comes with no word of its family."""
    classes = {"vocab.json": "GPT2Tokenizer", "vocab.txt": "BertTokenizer", "spiece.model": "T5Tokenizer"}
    return next((classes[name] for name in folder.files if name in classes), GENERIC_CLASS)


def compare(
    folder: TokenizerFolder, ours: tokenizers.Tokenizer, texts: Sequence[str], special_tokens: Sequence[str]
) -> Note | None:
    """transformers rebuilds the tokenizers of some families from their vocabulary, each release in its own way."""
    if importlib.util.find_spec("transformers") is None:
        return Note(
            f"{folder.path}/{DEFINITION} is applied as it is written. To be told where transformers would give "
            f"other ids, {_INSTALL}."
        )
    import transformers

    name = f"transformers {transformers.__version__}"
    tried = (*texts, *_PROBES, *(f"a{token} b {token}c" for token in special_tokens))
    try:
        theirs = _load(folder)
        pairs = [(ours.encode(text).ids, theirs.encode(text)) for text in tried]
    except Exception as error:  # Each class fails in its own way.
        return Note(f"{name} cannot use the tokenizer in {folder.path}: {describe_error(error)}.", True)
    if not (difference := _difference(pairs, len(texts), ours.id_to_token, theirs.convert_ids_to_tokens)):
        return None
    return Note(
        f"{name} tokenizes {difference}. Meshwright follows the files in {folder.path}. For the ids of transformers, "
        "give the folder that AutoTokenizer.from_pretrained(SOURCE).save_pretrained(FOLDER) writes.",
        True,
    )


def splitting(folder: TokenizerFolder, ours: tokenizers.Tokenizer) -> Splitting:
    """The parts with which `ours` gives transformers' ids, if it does not already and no text is lost that way."""
    if importlib.util.find_spec("transformers") is None:
        return {}
    try:
        theirs = _load(folder).backend_tokenizer
        parts = {key: part for key, part in json.loads(theirs.to_str()).items() if key in _SPLITTING}
        sides = ours, theirs, resplit(ours, parts)
        own, wanted, mended = ([side.encode(text, add_special_tokens=False).ids for text in _PROBES] for side in sides)
    except Exception:  # `compare` warns of it.
        return {}
    return parts if own != wanted == mended and ours.decode_batch(own) == ours.decode_batch(mended) else {}


def resplit(backend: tokenizers.Tokenizer, parts: Splitting) -> tokenizers.Tokenizer:
    own = {key: part for key, part in parts.items() if key in _SPLITTING}
    other: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(json.dumps(json.loads(backend.to_str()) | own))
    other.encode_special_tokens = backend.encode_special_tokens
    return other


def compare_with_sentencepiece(
    folder: TokenizerFolder, ours: tokenizers.Tokenizer, texts: Sequence[str]
) -> Note | None:
    """The model was trained on SentencePiece's ids, and transformers' conversion does not always give them."""
    theirs = _sentencepiece(folder)
    pairs = [(ours.encode(text, add_special_tokens=False).ids, theirs.encode(text)) for text in texts]
    if not (difference := _difference(pairs, len(texts), ours.id_to_token, theirs.id_to_piece)):
        return None
    return Note(
        f"SentencePiece tokenizes {difference}. Meshwright follows transformers' conversion of {folder.path}. "
        f"If the model's publisher has a {DEFINITION}, add it.",
        True,
    )


def _difference(
    pairs: Sequence[tuple[list[int], list[int]]], documents: int, ours: _Spell, theirs: _Spell
) -> str | None:
    """Each pair is our ids of a text, and theirs. The first ones are of documents."""
    if not (differing := next(((one, other) for one, other in pairs if one != other), None)):
        return None
    one, other = differing
    at = next(i for i, (a, b) in enumerate(zip_longest(one, other)) if a != b)
    count = sum(a != b for a, b in pairs[:documents])
    which = f"{count} of the first {documents} documents" if count else "some text, though none at this data's start,"
    return f"{which} otherwise: {[*map(theirs, other[at : at + _SHOWN])]} for {[*map(ours, one[at : at + _SHOWN])]}"
