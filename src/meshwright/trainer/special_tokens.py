"""Where a model's config and the run's tokenizer disagree on a special token, and what the export then says."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from meshwright.config.files import read_json_object
from meshwright.config.settings import RunConfig
from meshwright.data.tokenize.base import Tokenizer
from meshwright.data.tokenize.folder import has_tokenizer
from meshwright.data.tokenize.loading import UnreadTokenizer, load_tokenizer
from meshwright.models.config_notes import TOKEN_KEYS
from meshwright.models.source import ModelSource
from meshwright.notices import Note
from meshwright.trainer.job_data import JobData
from meshwright.trainer.past import Saved

_BEGIN, _END, _PAD = TOKEN_KEYS


class Description(NamedTuple):
    """Of the export: its config.json and generation_config.json, and what the user should know of its tokenizer."""

    config: dict[str, Any]
    generation_config: dict[str, Any] | None
    notes: list[Note]


def describe_for_export(settings: RunConfig, source: ModelSource, data: JobData, saved: Saved | None) -> Description:
    """`settings` are resolved."""
    tokenizer, state, notes = data.tokenizer, saved.manifest.state if saved else None, []
    path = source.folder / "generation_config.json" if source.folder else None
    config, generation = source.config, read_json_object(path) if path and path.exists() else None
    if state and not source.folder and state.data.tokenizer == (tokenizer and tokenizer.fingerprint):
        config = config | {key: state.config[key] for key in (_BEGIN, _END) if key in state.config}
        generation = state.generation_config
    elif tokenizer and settings.data.tokenizer != settings.model.source:
        own = load_tokenizer(str(source.folder)) if source.folder and has_tokenizer(source.folder) else None
        if settings.model.init == "pretrained" and not saved and not (own and own.content == tokenizer.content):
            message = f"These pretrained weights get the tokenizer {data.tokenizer_name}, which did not come with them."
            notes.append(Note(message, True))
        if config and not _mean_the_same(config, own, tokenizer):
            config, generation = config | {_BEGIN: next(iter(tokenizer.prefix), None), _END: data.end_id}, None
    chosen = {key: source.config.get(key) for key in TOKEN_KEYS if key in (settings.model.config or {})}
    config, generation = config | chosen, generation and generation | chosen
    if isinstance(tokenizer, UnreadTokenizer):
        message = (
            f"The token ids are not checked against the tokenizer, whose files go into the export. {tokenizer.problem}"
        )
        notes.append(Note(message, True))
    if not config or not tokenizer:
        return Description(config, generation, notes)
    notes += _doubts_about_padding(source, tokenizer, data.end_id)
    chats = [source.corpus.chat for source in data.samples.sources]
    of_documents = ((_BEGIN, next(iter(tokenizer.prefix), None)), (_END, data.end_id))
    for key, used in () if all(chats) else of_documents:
        # Generation goes by generation_config.json, where that says anything.
        named = _ids(generation or {}, key) or _ids(config, key)
        if used is not None and named and used not in named:
            notes.append(_disagreement(key, named, used, tokenizer))
        if used is not None:
            config, generation = _with(config, key, used), generation and _with(generation, key, used)
    for used in sorted({each for chat in chats if chat for each in chat.stop_ids}):
        if used not in (_ids(generation or {}, _END) or _ids(config, _END)):
            token = f"{used} ({tokenizer.token(used)!r})"
            notes.append(Note(f"The assistant's turns end with {token}. The trained model stops on that too."))
        config, generation = _with(config, _END, used), generation and _with(generation, _END, used)
    return Description(config, generation, notes)


def _ids(config: Mapping[str, Any], key: str) -> list[int]:
    value = config.get(key, (config.get("text_config") or {}).get(key))
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, int)]


def _mean_the_same(config: Mapping[str, Any], own: Tokenizer | None, used: Tokenizer) -> bool:
    """Whether the config's special ids are those of the tokenizer in use."""
    if isinstance(used, UnreadTokenizer) or (own and own.content == used.content):
        return True
    named = _ids(config, _BEGIN) + _ids(config, _END)
    if own and not isinstance(own, UnreadTokenizer):
        return bool(named) and all(own.token(each) == used.token(each) for each in named)
    return used.own_end_id in _ids(config, _END) and all(used.token(each) and used.is_special(each) for each in named)


def _with(config: dict[str, Any], key: str, used: int) -> dict[str, Any]:
    """A model may stop on several tokens, and begins with one."""
    if used in (named := _ids(config, key)):
        return config
    return config | {key: [*named, used] if named and key == _END else used}


def _disagreement(key: str, named: list[int], used: int, tokenizer: Tokenizer) -> Note:
    def spelled(ids: list[int]) -> str:
        return " and ".join(f"{each} ({token!r})" if (token := tokenizer.token(each)) else str(each) for each in ids)

    facts = f"{spelled([used])}, and the model's {key} is {spelled(named)}."
    if key == _BEGIN:
        return Note(f"Documents begin with {facts} The trained model gets the former.", True)
    is_chosen = tokenizer.end_id != tokenizer.own_end_id
    advice = "" if is_chosen else f" For the model's own end token, set data.end_id={named[0]}."
    return Note(f"Documents end with {facts} The trained model stops on both.{advice}", not is_chosen)


def _doubts_about_padding(source: ModelSource, tokenizer: Tokenizer, end_id: int | None) -> Iterator[Note]:
    pad = getattr(source.spec, "padding_id", next(iter(_ids(source.config, _PAD)), None))
    if pad is None or (pad == tokenizer.pad_id and (pad != end_id or end_id == tokenizer.own_end_id)):
        return
    if pad in (end_id, *tokenizer.prefix) or not tokenizer.is_special(pad):
        yield Note(
            f"The model's pad_token_id={pad} is {tokenizer.token(pad)!r} to this tokenizer, which documents hold, and "
            "the embedding's padding row is not trained. To train it, set model.config.pad_token_id=null.",
            True,
        )
