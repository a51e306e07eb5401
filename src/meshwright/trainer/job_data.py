"""A job's data and tokenizer, checked against each other and against the model."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from meshwright.config.data_sources import Source, sources_of
from meshwright.config.settings import DataSettings, RunConfig
from meshwright.data.corpus import Corpus, open_corpus
from meshwright.data.sample.mixture import Mixture
from meshwright.data.tokenizer import ByteTokenizer, Tokenizer, has_tokenizer, load_tokenizer
from meshwright.errors import InputError
from meshwright.models.source import ModelSource
from meshwright.retries import retried
from meshwright.trainer.past import Saved

# Runs with different seeds are then judged on the same samples.
_VALIDATION_SEED = 0


class JobData(NamedTuple):
    samples: Mixture
    validation: Mixture | None
    end_id: int | None
    tokenizer: Tokenizer | None
    tokenizer_name: str | None


def open_job_data(config: RunConfig, model: ModelSource, seq_len: int, saved: Saved | None = None) -> JobData:
    data = config.data
    has_own = model.folder is not None and has_tokenizer(model.folder)
    name, place = find_tokenizer(data.tokenizer or (config.model.source if has_own else None), saved)
    load = functools.cache(lambda: retried(load_tokenizer)(place or "bytes"))
    corpora: list[Corpus] = []

    def mix(sources: Sequence[Source], seed: int, batch: int) -> Mixture:
        for corpus in open_corpora(data, sources, load):
            corpus.check_fits(model.spec.vocab, seq_len, batch if len(sources) == 1 else 1)
            corpora.append(corpus)
        return Mixture(corpora[-len(sources) :], weights_of(sources), seq_len, seed)

    samples = mix(sources_of(data.train or ()), config.train.seed, config.train.global_batch)
    validation = mix(sources_of(data.validation), _VALIDATION_SEED, 1) if data.validation else None
    tokenized = [corpus for corpus in corpora if corpus.tokenizer_fingerprint]
    # Token ids that come without a tokenizer, for a model that has none, are not taken to be bytes.
    tokenizer = load() if name or any(c.tokenizer_fingerprint == load().fingerprint for c in tokenized) else None
    _check_one_tokenizer(tokenized, tokenizer, name or "bytes")
    end_id = _find_end_id(data, tokenized, tokenizer, model)
    return JobData(samples, validation, end_id, tokenizer, (name or "bytes") if tokenizer else None)


def open_corpora(data: DataSettings, sources: Sequence[Source], load: Callable[[], Tokenizer]) -> Iterator[Corpus]:
    cache_dir = Path(data.cache_dir) if data.cache_dir else None
    return (open_corpus(source.path, load, cache_dir, data.text_field) for source in sources)


def weights_of(sources: Sequence[Source]) -> list[float]:
    return [weight for _, weight in sources if weight is not None]


def find_tokenizer(name: str | None, saved: Saved | None) -> tuple[str | None, str | None]:
    """Its name, and where it is loaded from. A run keeps a copy, which serves unless another tokenizer is named."""
    if not saved or not (fingerprint := saved.manifest.state.data.tokenizer):
        return name, name
    if name and not saved.stands_in_for(name, "data", "tokenizer", has_tokenizer(Path(name).expanduser())):
        return name, name
    name = saved.settings["data"].get("tokenizer") or "bytes"
    return name, saved.folder.tokenizer_source(fingerprint, name)


def _check_one_tokenizer(tokenized: Sequence[Corpus], tokenizer: Tokenizer | None, name: str) -> None:
    for corpus in tokenized:
        if tokenizer and corpus.tokenizer_fingerprint != tokenizer.fingerprint:
            raise InputError(
                f"{corpus.source} was prepared with another tokenizer than {name}. Set data.tokenizer to that one."
            )
        if corpus.tokenizer_fingerprint != tokenized[0].tokenizer_fingerprint:
            raise InputError(
                f"{tokenized[0].source} and {corpus.source} were prepared with different tokenizers. "
                "Prepare both with the same one."
            )


def _find_end_id(
    data: DataSettings, tokenized: Sequence[Corpus], tokenizer: Tokenizer | None, model: ModelSource
) -> int | None:
    if data.end_id is not None:
        if data.end_id >= model.spec.vocab:
            raise InputError(f"data.end_id={data.end_id} is outside the model's vocabulary of {model.spec.vocab}.")
        if tokenized and tokenized[0].end_id != data.end_id:
            raise InputError(
                f"data.end_id={data.end_id}, but the documents of {tokenized[0].source} end with "
                f"{tokenized[0].end_id}. Leave data.end_id out: it is for .npy and .bin files made elsewhere."
            )
        return data.end_id
    if tokenized:
        return tokenized[0].end_id
    if tokenizer:
        return tokenizer.end_id
    if model.spec.vocab == ByteTokenizer.vocab_size:
        return ByteTokenizer.end_id
    if data.document_mask:
        named = model.config.get("eos_token_id")
        raise InputError(
            "data.document_mask=true needs the token that ends a document, and data.train holds bare ids. "
            "Set data.tokenizer to the tokenizer that made them, or data.end_id to that token's id"
            + ("." if named is None else f" (the model's eos_token_id is {named}).")
        )
    return None
