"""Small chat tokenizers in the manner of three families, conversations for them, and transformers as their oracle."""

import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from meshwright import InputError
from meshwright.config.files import locate_folder

VOCAB = 331
# The assistant's turn stands between [[ and ]]. Only the oracle's copy of a template has generation tags there.
_TEMPLATES = {
    "llama3": (
        "{{ bos_token }}{% if tools %}<|head|>system<|body|>\n\n{{ tools | tojson(indent=1) }}<|eot|>{% endif %}"
        "{% for m in messages %}<|head|>{{ m.role }}<|body|>\n\n"
        "{% if m.tool_calls %}[[{{ m.tool_calls[0].function | tojson }}<|eom|>]]"
        "{% elif m.role == 'assistant' %}[[{{ m.content | trim }}<|eot|>]]"
        "{% else %}{{ m.content | trim }}<|eot|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}"
    ),
    "qwen3": (
        "{% set last = namespace(question=0) %}{% for m in messages %}"
        "{% if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}{% endfor %}"
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}[["
        "{% set parts = (m.content or '').split('</think>') %}"
        "{% set thought = m.reasoning_content or (parts[:-1] | join).replace('<think>', '') %}"
        "{% if loop.index > last.question and (thought or loop.last) %}"
        "<think>\n{{ thought.strip() }}\n</think>\n\n{% endif %}{{ parts[-1].lstrip() }}"
        "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>]]{{ '\\n' }}"
        "{% else %}{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "gemma": (
        "{{ bos_token }}{% set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}"
        "{% for m in (messages[1:] if system else messages) %}"
        "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Roles must take turns.') }}{% endif %}"
        "{% set text = m.content if m.content is string else m.content | map(attribute='text') | map('trim') | join %}"
        "{% if m.role == 'user' %}<turn>user\n{{ system if loop.first }}{{ text | trim }}<end_turn>\n"
        "{% else %}<turn>model\n[[{{ text | trim }}<end_turn>]]{{ '\\n' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<turn>model\n{% endif %}"
    ),
}
FAMILIES = list(_TEMPLATES)
_SPECIAL = ["<s>", "</s>", "<|head|>", "<|body|>", "<|eot|>", "<|eom|>", "<|im_start|>", "<|im_end|>", "<turn>"]
_WORDS = ["the", "mesh", "it's", "naïve", "数据", "rank.", "(x)", "user", "assistant", "why?\n", "so,"]
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "<é>", "parameters": {"b": 1, "a": 2.5}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"b": 2, "a": 1}}}


def template(family, tagged=False):
    begin, end = ("{% generation %}", "{% endgeneration %}") if tagged else ("", "")
    return _TEMPLATES[family].replace("[[", begin).replace("]]", end)


def save_tokenizer(folder, family, **config):
    """It adds a start token to any text, as the real ones do, and pads with its end token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), [*_SPECIAL, "<end_turn>"]
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([" ".join(_WORDS), *_WORDS, "system", "model\n\n"], trainer)
    backend.add_tokens(["<think>", "</think>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    end = "<|im_end|>" if family == "qwen3" else "</s>"
    usual = {"bos_token": "<s>", "eos_token": end, "pad_token": end, "chat_template": template(family)}
    written = {key: value for key, value in (usual | config).items() if value is not None}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **written}))
    return folder


def download(name, *patterns):
    try:
        return locate_folder(name, ["*.json", "*.jinja", "merges.txt", *patterns])
    except InputError as error:
        pytest.skip(str(error))


def chat(*contents, **fields):
    """The user and the assistant take turns. A whole message may stand in place of a content."""
    roles = ["user", "assistant"] * len(contents)
    listed = [c if isinstance(c, dict) else {"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    return {"messages": listed, **fields}


def random_chats(count, seed=0, most_words=6):
    """Some have a system message, and some spell the tokens that end a turn."""
    rng = random.Random(seed)

    def text():
        return " ".join(rng.choices([*_WORDS, "</s>", "<|im_end|>", "<|eot|>"], k=rng.randint(1, most_words)))

    records = [chat(*(text() for _ in range(rng.choice([2, 2, 4])))) for _ in range(count)]
    for record in records[::3]:
        record["messages"].insert(0, {"role": "system", "content": text()})
    return records


def save_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def expected(folder, records, family=None):
    """For each record, transformers' ids and mask.

    A real template has no tags. It never changes an earlier turn, and ends each with its end token and a line feed.
    """
    import transformers

    tokenizer, results = transformers.AutoTokenizer.from_pretrained(folder), []

    def apply(messages, **keys):
        return tokenizer.apply_chat_template(messages, tools=record.get("tools"), return_dict=True, **keys)

    for record in records:
        ids = apply(messages := record["messages"])["input_ids"]
        if family:
            tagged = apply(messages, chat_template=template(family, True), return_assistant_tokens_mask=True)
            assert tagged["input_ids"] == ids
            mask = tagged["assistant_masks"]
        else:
            mask = [0] * len(ids)
            for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
                start = len(apply(messages[:index], add_generation_prompt=True)["input_ids"])
                stop = len(apply(messages[: index + 1])["input_ids"]) - 1
                mask[start:stop] = [1] * (stop - start)
        results.append((ids, mask))
    return results
