"""What a job needs for conversations: how they are rendered and packed, and a tokenizer that has their template."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import date

import xxhash

from meshwright.config.settings import DataSettings, RunConfig
from meshwright.data.chat.conversation import READ_AS_TEXT
from meshwright.data.chat.packing import PackingRules
from meshwright.data.chat.template import read_templates
from meshwright.data.corpus import Corpus
from meshwright.data.sample.state import DataState, TokenizerName
from meshwright.data.tokenize.base import Tokenizer
from meshwright.data.tokenize.hub import HubTokenizer
from meshwright.errors import InputError
from meshwright.runlog.folder import RunFolder

_CHAT_SETTINGS = ("chat_template", "too_long", "ignore_fields")


def date_of_run(folder: RunFolder | None, state: DataState | None) -> date:
    """What a template takes for today: the day on which the run began, so that its tokens never change."""
    starts = [event for event in folder.read_events() if event.kind == "start"] if folder else []
    for known_as in (state.tokenizer if state else None, *(e.details.get("data", {}).get("tokenizer") for e in starts)):
        with suppress(ValueError):
            return date.fromisoformat(TokenizerName.read(known_as).today)
    return date.fromtimestamp(starts[0].time) if starts else date.today()


def packing_rules(data: DataSettings, seq_len: int, fewest_samples: int, shares_samples: bool) -> PackingRules:
    return PackingRules(seq_len, data.too_long == "cut", fewest_samples, shares_samples)


def check_chat_settings(config: RunConfig, trained_on: Sequence[Corpus], corpora: Sequence[Corpus]) -> None:
    usual = DataSettings()
    if not any(corpus.chat for corpus in corpora):
        for key in (key for key in _CHAT_SETTINGS if getattr(config.data, key) != getattr(usual, key)):
            raise InputError(f"data.{key} has no effect: {corpora[0].source} {READ_AS_TEXT}")
    if config.train.cuda_graphs and (chat := next((corpus for corpus in trained_on if corpus.chat), None)):
        raise InputError(
            f"train.cuda_graphs cannot work with the conversations of {chat.source}. It replays the same kernels for "
            "every micro-batch, and their attention differs in each. Use train.cuda_graphs=false."
        )


def with_chat_template(
    tokenizer: Tokenizer | None, data: DataSettings, trained_on: Sequence[Corpus], corpora: Sequence[Corpus]
) -> Tokenizer | None:
    """The tokenizer for the export, with the template that is trained with. The validation must have the same."""
    chats = {corpus.source: corpus.chat for corpus in corpora if corpus.chat}
    if not chats:
        return tokenizer
    (first, chat), *_ = chats.items()
    templates = read_templates(data.chat_template) if data.chat_template else chat.templates
    for source in (source for source, each in chats.items() if each.templates != templates):
        raise InputError(
            f"The conversations of {source} have another chat template than {data.chat_template or first}, and a "
            "model is trained with one. Give the same file to `prepare --chat-template` and to data.chat_template."
        )
    if not isinstance(tokenizer, HubTokenizer) or not any(corpus.chat for corpus in trained_on):
        return tokenizer
    digest = xxhash.xxh3_64_hexdigest(json.dumps([templates, chat.splitting], sort_keys=True).encode())
    # A prepared folder has its own date, which is already in its tokens.
    days = (
        f"{corpus.chat.today:%Y%m%d}" for corpus in trained_on if corpus.files and corpus.chat and corpus.chat.today
    )
    return tokenizer.with_templates(
        templates, chat.splitting, str(TokenizerName(tokenizer.fingerprint, digest, next(days, "")))
    )
