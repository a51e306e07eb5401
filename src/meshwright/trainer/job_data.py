"""A job's data and tokenizer, checked against each other and against the model."""

import functools
from pathlib import Path
from typing import NamedTuple

from meshwright.data.corpus import Corpus, open_corpus
from meshwright.data.samples import Samples
from meshwright.data.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from meshwright.errors import InputError
from meshwright.spec.settings import RunConfig
from meshwright.spec.source import ModelSource


class JobData(NamedTuple):
    corpus: Corpus
    validation: Samples | None
    end_id: int | None
    tokenizer: Tokenizer | None
    tokenizer_name: str | None


def open_job_data(config: RunConfig, train: str, model: ModelSource, seq_len: int) -> JobData:
    data = config.data
    has_own = model.folder is not None and has_tokenizer(model.folder)
    name = data.tokenizer or (config.model.source if has_own else None)
    load = functools.cache(lambda: load_tokenizer(name or "bytes"))
    cache_dir = Path(data.cache_dir) if data.cache_dir else None
    corpus = open_corpus(train, load, cache_dir)
    corpus.check_fits(model.spec.vocab, seq_len, config.train.global_batch)
    validation = None
    if data.validation:
        held_out = open_corpus(data.validation, load, cache_dir)
        held_out.check_fits(model.spec.vocab, seq_len, 1)
        validation = Samples(held_out, seq_len, seed=0)
    # Token ids that come without a tokenizer, for a model that has none, are not taken to be bytes.
    tokenizer = load() if name or corpus.tokenizer_fingerprint == load().fingerprint else None
    if tokenizer and corpus.tokenizer_fingerprint not in (None, tokenizer.fingerprint):
        raise InputError(f"{train} was prepared with another tokenizer than {name}. Set data.tokenizer to that one.")
    known = (data.end_id, corpus.end_id, tokenizer.end_id if tokenizer else None)
    end_id = next((found for found in known if found is not None), None)
    if data.document_mask and end_id is None:
        raise InputError(
            f"data.document_mask=true needs the token that ends a document, and {train} holds only ids. "
            "Set data.end_id to that token's id, or data.tokenizer to the tokenizer that made them."
        )
    return JobData(corpus, validation, end_id, tokenizer, (name or "bytes") if tokenizer else None)
