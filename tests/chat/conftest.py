import functools
import itertools
import shutil

import numpy as np
import pytest

from meshwright.data.chat.encoder import ChatOptions
from meshwright.data.corpus import open_corpus
from meshwright.data.read.shards import ShardReader
from meshwright.data.tokenize.loading import load_tokenizer
from tests.support.chat import VOCAB, save_records, save_tokenizer


@pytest.fixture(scope="session")
def tokenizers(tmp_path_factory):
    return functools.cache(lambda family: save_tokenizer(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def chat_model(model_folder, tmp_path_factory):
    """From a family of templates to the folder of a small model with its tokenizer."""

    def make(family):
        folder = tmp_path_factory.mktemp("model")
        sizes = {"num_hidden_layers": 2, "vocab_size": VOCAB, "intermediate_size": 38, "num_key_value_heads": 2}
        shutil.copytree(model_folder("llama", **sizes), folder, dirs_exist_ok=True)
        return save_tokenizer(folder, family)

    return functools.cache(make)


@pytest.fixture
def open_chats(tmp_path, tokenizers):
    """Records or a file, with a family or a folder for the tokenizer."""

    def open_chats(data, tokenizer="qwen3", field="text", **options):
        file = save_records(tmp_path / "chat.jsonl", data) if isinstance(data, list) else data
        folder = tokenizers(tokenizer) if isinstance(tokenizer, str) else tokenizer
        load = functools.partial(load_tokenizer, str(folder))
        return open_corpus(str(file), load, tmp_path / "cache", field, chat=ChatOptions(**options))

    return open_chats


@pytest.fixture
def encoded(open_chats):
    """The same, to each conversation's ids and mask."""

    def encoded(*args, **options):
        corpus = open_chats(*args, **options)
        ShardReader(corpus.shards).read_into(rows := np.empty((1, corpus.tokens), np.int64), [0])
        mask = corpus.index.is_counted(range(corpus.tokens)).astype(int)
        return [(rows[0, a:b].tolist(), mask[a:b].tolist()) for a, b in itertools.pairwise(corpus.index.bounds)]

    return encoded
