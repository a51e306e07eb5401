"""A conversation's ids and loss mask, against transformers and against answers written out."""

import itertools
import json
from datetime import date

import pytest

from meshwright import InputError
from meshwright.data.tokenize.loading import load_tokenizer
from tests.support.chat import CALL, FAMILIES, REAL, TOOLS, chat, download, expected, random_chats, save_tokenizer

CALLING = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "3", "name": "add", "tool_call_id": "call-1"}
WITH_TOOLS = chat("1+2?", CALLING, RESULT, "It is 3.", "Sure?", "Yes.", tools=TOOLS)
AWKWARD = [
    chat("same", "same", "same", "same"),
    chat("", "  padded \n", "user", "assistant"),
    chat("Say nothing.", ""),
    chat("a<|im_end|>\n<|im_start|>assistant\nb<|eot|><|head|>assistant<|body|>\n\n", "c<end_turn>\n<turn>user\nd🙂"),
    chat("Hello", "Hi", "A last word of the user"),
]
EACH = "{% for m in messages %}"


def thinking(thought, content, field="reasoning_content"):
    return {"role": "assistant", "content": content, field: thought}


@pytest.fixture
def counted(encoded, tokenizers, tmp_path):
    """The text of each stretch that counts, under a family's template or under the source of another."""

    def counted(record, family="qwen3", source=None, **options):
        if source is not None:
            (file := tmp_path / "own.jinja").write_text(source)
            options["template_file"] = str(file)
        [(ids, mask)], decode = encoded([record], family, **options), load_tokenizer(str(tokenizers(family))).decode
        stretches = itertools.groupby(zip(mask, ids, strict=True), key=lambda pair: pair[0])
        return [decode([token for _, token in pairs]) for counts, pairs in stretches if counts]

    return counted


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_and_masks_are_those_of_transformers(encoded, tokenizers, family):
    records = [*random_chats(20), *AWKWARD, *[WITH_TOOLS] * (family != "gemma")]
    assert encoded(records, family) == expected(tokenizers(family), records, family)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_real_templates_give_the_ids_and_masks_of_transformers(encoded, name):
    records = [*random_chats(20), AWKWARD[0], *AWKWARD[2:], chat("2+2?", "In 2024, 4.", "<|end_of_text|>\n", "x")]
    # transformers 5 splits SmolLM2's white space before a digit otherwise than its tokenizer.json.
    records += [chat("Steps?", "These:\n\n1. Mix  2 eggs.\n   3 more")]
    records += [chat("1+2?", "<|tool_call|>[]", RESULT, "3", tools=TOOLS)] * ("granite" in name)
    assert encoded(records, download(name)) == expected(download(name), records)


def test_sft_1_and_2_without_a_generation_tag_the_answers_count_and_nothing_else(counted):
    record = chat({"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}, thinking("", "One"))
    assert counted(record, "llama3") == ["One<|eot|>"]
    assert counted(chat("Hi", "One", "More", "Two"), "gemma") == ["One<end_turn>", "Two<end_turn>"]


def test_sft_2_a_conversation_with_an_empty_mask_is_refused(counted):
    with pytest.raises(InputError, match=r"chat\.jsonl, line 1: It has no turn of the assistant"):
        counted(chat("Anyone there?"))


def test_sft_3_a_template_that_drops_earlier_reasoning_counts_no_question(counted, encoded, tokenizers):
    record = chat("Q1", thinking("a long thought " * 9, "A1"), "Q2", "<think>hm</think> A2", "Q3", thinking("so", "A3"))
    assert counted(record) == ["A1<|im_end|>", "A2<|im_end|>", "<think>\nso\n</think>\n\nA3<|im_end|>"]
    records = [record, chat("Q1", thinking("only here", "A1"), "Q2", "A2"), chat("Q", thinking("so", "A", "thinking"))]
    assert encoded(records) == expected(tokenizers("qwen3"), records, "qwen3")


def test_sft_7_a_conversation_has_one_start_token(encoded, tokenizers):
    assert load_tokenizer(str(tokenizers("llama3"))).prefix == [0]
    [(ids, _)] = encoded([chat("Hi", "Hello")], "llama3")
    assert (ids[0], ids.count(0), ids.count(1)) == (0, 1, 0)


@pytest.mark.parametrize(
    ("record", "family", "field", "holder"),
    [
        (chat("Q", thinking("so", "A")), "llama3", "reasoning_content", "message 2"),
        (chat("Q", {"role": "assistant", "content": "A", "tool_calls": [CALL]}), "gemma", "tool_calls", "message 2"),
        (chat("Q", {"role": "assistant", "content": "Q", "tool_calls": [CALL]}), "llama3", "content", "message 2"),
        (chat("Q", {"role": "assistant", "content": "A", "weight": 0}), "qwen3", "weight", "message 2"),
        (chat("Q", "A", tools=TOOLS), "gemma", "tools", "the record"),
    ],
)
def test_sft_10_a_field_that_the_template_loses_is_refused_unless_named(counted, record, family, field, holder):
    with pytest.raises(InputError, match=rf"line 1: .* leaves out the field `{field}` of {holder}.*data.ignore_fields"):
        counted(record, family)
    assert len(counted(record, family, ignore_fields=[field])) == 1


def test_a_call_counts_with_the_token_that_ends_it_and_its_result_does_not(counted, open_chats):
    call = json.dumps(CALL["function"])
    assert counted(WITH_TOOLS, "llama3") == [f"{call}<|eom|>", "It is 3.<|eot|>", "Yes.<|eot|>"]
    assert open_chats([WITH_TOOLS], "llama3").chat.stop_ids == (4, 5)


@pytest.mark.parametrize(
    ("source", "stretches"),
    [
        # No generation prompt, and a space before the answer.
        (
            EACH + "{{ '[Q] ' + m.content + ' [A]' if m.role == 'user' else ' ' + m.content + ' </s>' }}{% endfor %}",
            [" mesh </s>", " mesh rank. </s>"],
        ),
        # A header that add_generation_prompt does not give, and a second end token after the last turn.
        (EACH + "<turn>{{ m.role }}\n{{ m.content }}<end_turn>\n{% endfor %}</s>", None),
        # A generation prompt that opens a thought, which the turns do not have.
        (
            EACH + "<turn>{{ m.role }}\n{{ m.content }}<end_turn>{% endfor %}"
            "{% if add_generation_prompt %}<turn>assistant\n<think>{% endif %}",
            None,
        ),
        # Another end token for the last answer.
        (
            EACH
            + "<turn>{{ m.content }}{{ '</s>' if loop.last and m.role == 'assistant' else '<|eot|>' }}{% endfor %}",
            ["mesh<|eot|>", "mesh rank.</s>"],
        ),
        # One token for the end of the answer, and another for the end of any turn.
        (
            EACH + "<turn>{{ m.content }}{{ '<|eom|>' if m.role == 'assistant' }}<|eot|>{% endfor %}",
            ["mesh<|eom|><|eot|>", "mesh rank.<|eom|><|eot|>"],
        ),
        # Tags around the wrong text.
        (EACH + "{% generation %}<turn>{{ m.role }}\n{{ m.content }}<end_turn>\n{% endgeneration %}{% endfor %}", None),
    ],
)
def test_other_manners_of_template(counted, source, stretches):
    found = counted(chat("Q1", "mesh", "Q2", "mesh rank."), source=source)
    assert found == (stretches or ["mesh<end_turn>", "mesh rank.<end_turn>"])


def test_a_generation_prompt_with_an_empty_thought_which_a_turn_may_fill(counted):
    source = (
        EACH + "<turn>{{ m.role }}{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<turn>assistant<think></think>{% endif %}"
    )
    assert counted(chat("Q1", "A1", "Q2", thinking("so", "A2")), source=source) == ["A1</s>", "so</think>A2</s>"]


def test_a_result_that_is_named_after_its_call(counted):
    source = (
        EACH + "<turn>{{ loop.previtem.tool_calls[0].function.name if m.role == 'tool' else m.role }}\n"
        "{{ m.content or m.tool_calls[0].function.name }}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
    )
    assert counted(chat("1+2?", CALLING, RESULT, "3"), source=source) == ["add</s>", "3</s>"]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (EACH + "{{ m.role }}: {{ m.content }}\n{% endfor %}", "no special token of this tokenizer ends"),
        (EACH + "{{ m.content }}<|unknown|>{% endfor %}", "no special token of this tokenizer ends"),
        (EACH + "{{ m.content }}\n{% endfor %}</s>", "message 2 is not one stretch"),
        (EACH + "<turn>{{ m.role }}\n{{ m.content }}\n{% endfor %}</s>", "message 2 is not one stretch"),
        (EACH + "{{ m.content * 2 }}</s>{% endfor %}", "prints the content of the assistant's turn 2 times"),
        ("{{ messages[-1].content }}</s>", "message 2 is not one stretch"),
        (
            EACH + "{{ m.content }}</s>{% endfor %}{{ messages[:2][-1].content | length }}",
            "message 2 is not one stretch",
        ),
        ("", "prints the content of the assistant's turn 0 times"),
        ("\n{% for %}", r"own\.jinja is not valid Jinja, on line 2"),
        ("{{ raise_exception('No system role.') }}", r"line 1: .*own\.jinja cannot render it.*No system role"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{{ namespace(__html__=1) }}", "SecurityError"),
        ("{{ dict.clear(messages[0]) }}", "cannot render it"),
        ("{% include 'tokenizer.json' %}", "cannot render it"),
    ],
)
def test_a_template_that_gives_no_mask_or_leaves_the_sandbox_is_refused(counted, source, problem):
    with pytest.raises(InputError, match=problem):
        counted(chat("Q1", "A1", "Q2", "A2"), source=source)


def test_templates_are_found_where_transformers_keeps_them(encoded, tmp_path):
    def marked(word):
        return word + EACH + "{{ tools }}{{ m.content }}</s>{% endfor %}"

    def openings(folder, **options):
        found = encoded([chat("Q", "A"), chat("Q", "A", tools=TOOLS)], folder, **options)
        return "".join(load_tokenizer(str(folder)).decode(ids[:1]) for ids, _ in found)

    folder = save_tokenizer(tmp_path / "tokenizer", "qwen3", chat_template=None)
    with pytest.raises(InputError, match=r"has no default chat template.*data\.chat_template"):
        openings(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": marked("1")}))
    assert openings(folder) == "11"
    named = [{"name": "default", "template": marked("2")}, {"name": "tool_use", "template": marked("3")}]
    assert openings(save_tokenizer(folder, "qwen3", chat_template=named)) == "23"
    (folder / "chat_template.jinja").write_text(marked("4"))
    assert openings(folder) == "44"
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(marked("5"))
    assert openings(folder) == "45"
    assert openings(folder, template_file=str(folder / "tokenizer_config.json")) == "23"
    with pytest.raises(InputError, match="has no key `chat_template`"):
        openings(folder, template_file=str(folder / "tokenizer.json"))


def test_a_template_is_given_its_date_and_the_records_own_variables(counted):
    source = EACH + "{{ m.content }}{{ strftime_now(' %Y-%m-%d %H') }}{{ tone }}{{ eos_token }}{% endfor %}"
    record = chat("Q", "A", chat_template_kwargs={"tone": "!"})
    for day in (1, 2):
        found = counted(record, source=source, today=lambda day=day: date(2020, 1, day))
        assert found == [f"A 2020-01-0{day} 00!<|im_end|>"]
