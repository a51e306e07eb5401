import json
import random

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from meshwright.data.corpus import open_corpus
from meshwright.data.tokenize.loading import load_tokenizer

LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture(scope="session")
def prose():
    words = ["the", "mesh", "it's", "naïve", "数据", "🙂", "12345", "rank.", "(x)"]
    gaps = [" ", " ", " ", " ", "  ", "\n", "\n\n", "\n    ", ", "]
    rng = random.Random(0)
    return "".join(rng.choice(words) + rng.choice(gaps) for _ in range(1500))


@pytest.fixture
def make_tokenizer(tmp_path, prose):
    """Writes a small tokenizer in the style of a model family, with <s> as id 0 and </s> as id 1."""

    def make(style="gpt2", template="<s> $A", config=None):
        backend = Tokenizer(models.BPE())
        if style == "gpt2":
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        elif style == "llama3":
            backend.pre_tokenizer = pre_tokenizers.Sequence(
                [
                    pre_tokenizers.Split(Regex(LLAMA3_SPLIT), "isolated"),
                    pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
                ]
            )
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        trainer = trainers.BpeTrainer(
            vocab_size=320,
            special_tokens=["<s>", "</s>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator([prose if style in ("gpt2", "llama3") else prose.replace("\n", " \n ")], trainer)
        if style == "llama2":
            backend.pre_tokenizer = None
            backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 1)])
        folder = tmp_path / f"tokenizer-{style}"
        folder.mkdir(exist_ok=True)
        backend.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"} if config is None else config))
        return folder

    return make


@pytest.fixture
def open_data(tmp_path):
    return lambda source, tokenizer="bytes": open_corpus(
        str(source), lambda: load_tokenizer(str(tokenizer)), tmp_path / "cache"
    )


@pytest.fixture
def stream(open_data):
    """The tokens of a source, as a list."""
    return lambda *args: [
        token for shard in open_data(*args).shards for token in shard.read([range(shard.tokens)])[0].tolist()
    ]
