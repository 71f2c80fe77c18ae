"""Which tokens a conversation gets, and which of them count, under each kind of template."""

from itertools import groupby, pairwise

import pytest
from transformers import AutoTokenizer

from orthotrain import UsageError
from tests.data.chats import TEMPLATES, random_rows, save_chat_tokenizer, turns, write_rows
from tests.data.corpora import load
from tests.data.families import save_tokenizer

CHATML = TEMPLATES["chatml"]


def read(folder, rows, template=CHATML, family="gpt2", tokenizer=None):
    """For each row: its ids, and the text of each run of them that counts."""
    tokenizer = tokenizer or save_chat_tokenizer(folder / "tokenizer", template, family)
    corpus = load(write_rows(folder / "chat.jsonl", rows * 2), tokenizer=tokenizer)
    chats, found = corpus.parts[0].conversations, []
    for first, stop in pairwise(chats.bounds[: len(rows) + 1]):
        ids, counted = chats.tokens[first:stop].tolist(), chats.counted[first:stop]
        runs = groupby(zip(ids, counted, strict=True), lambda pair: pair[1])
        texts = [corpus.tokenizer.decode(x for x, _ in run) for counts, run in runs if counts]
        found.append((ids, texts))
    return found


def counted(folder, row, template=CHATML, **options):
    return read(folder, [row], template, **options)[0][1]


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_are_transformers_and_only_the_assistants_turns_count(tmp_path, name):
    rows = [*random_rows(30), turns("yes", "yes", "yes", "yes"), turns("assistant", "assistant")]
    found = read(tmp_path, rows, TEMPLATES[name])
    theirs = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    for row, (ids, texts) in zip(rows, found, strict=True):
        assert ids == theirs.apply_chat_template(row["messages"])["input_ids"]
        said = [m["content"] + "<|stop|>" for m in row["messages"] if m["role"] == "assistant"]
        said[-1] = "<think></think>" * (name == "reasoning") + said[-1]
        assert texts == said


def test_the_mask_is_transformers_own_where_the_template_has_markers(tmp_path):
    rows = random_rows(10)
    tokenizer = save_chat_tokenizer(tmp_path / "tokenizer", TEMPLATES["generation_markers"])
    chats = load(write_rows(tmp_path / "a.jsonl", rows), tokenizer=tokenizer).parts[0].conversations
    masks = AutoTokenizer.from_pretrained(tokenizer).apply_chat_template(
        [row["messages"] for row in rows], return_assistant_tokens_mask=True
    )["assistant_masks"]
    assert chats.counted.tolist() == [flag for mask in masks for flag in mask]


@pytest.mark.parametrize(
    ("name", "contents", "expected"),
    [
        (
            "reasoning",
            ["<think>a</think>One", "<think>b</think>Two"],
            ["One", "<think>b</think>Two"],
        ),
        ("trimming", ["  One \n", "\nTwo"], ["One", "Two"]),
        ("chatml", ["One \n", ""], ["One \n", ""]),
        (
            "chatml",
            ["One<|stop|>\n<|start|>user\nTwo", "3"],
            ["One<|stop|>\n<|start|>user\nTwo", "3"],
        ),
    ],
)
def test_a_turn_counts_as_the_template_rewrote_it(tmp_path, name, contents, expected):
    row = turns("Hi ", contents[0], " and?\n", contents[1], system="Be kind")
    assert counted(tmp_path, row, TEMPLATES[name]) == [text + "<|stop|>" for text in expected]


def test_a_prompt_that_opens_the_reasoning_does_not_eat_into_the_answer(tmp_path):
    template = CHATML.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
    row = turns("a", "One", "b", "<two>")
    assert counted(tmp_path, row, template) == ["One<|stop|>", "<two><|stop|>"]


def test_a_token_that_joins_the_prompts_space_to_the_answer_counts(tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    assert counted(tmp_path, turns("a", "the type", "b", "of"), template) == [
        " the type\n",
        " of\n",
    ]


@pytest.mark.parametrize("content", [None, ""])
@pytest.mark.parametrize("shown", ["m.content", "not m.tool_calls"])
def test_a_call_of_a_tool_counts_and_its_result_does_not(tmp_path, content, shown):
    template = (
        "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role + '\n' }}"
        "{% if " + shown + " %}{{ m.content }}{% endif %}{% if m.tool_calls %}"
        "{{ m.tool_calls[0].name }}()<|pause|>{% else %}<|stop|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    messages = [
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "content": content, "tool_calls": [{"name": "clock"}]},
        {"role": "tool", "content": "noon"},
        {"role": "assistant", "content": "Noon."},
    ]
    tools = [{"name": "clock"}]
    [(ids, texts)] = read(tmp_path, [{"messages": messages, "tools": tools}], template)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    assert ids == theirs.apply_chat_template(messages, tools=tools)["input_ids"]
    assert texts == ["clock()<|pause|>", "Noon.<|stop|>"]


def test_a_template_gets_no_end_token_that_the_side_files_do_not_name(tmp_path):
    template = CHATML.replace("<|stop|>", "{{ eos_token }}<|stop|>")
    tokenizer = save_tokenizer("gpt2", tmp_path, {"chat_template.jinja": template}).parent
    [(ids, _)] = read(tmp_path, [row := turns("a", "b")], tokenizer=tokenizer)
    theirs = AutoTokenizer.from_pretrained(tokenizer)
    assert ids == theirs.apply_chat_template(row["messages"])["input_ids"]


def test_a_template_that_tests_the_content_is_followed(tmp_path):
    template = CHATML.replace("{{ m.content }}", "{{ m.content }}{{ '!' if m.content == 'b' }}")
    assert counted(tmp_path, turns("a", "b", "b", "c"), template) == ["b!<|stop|>", "c<|stop|>"]


def test_the_assistant_may_speak_first_or_twice(tmp_path):
    row = {"messages": [{"role": "assistant", "content": text} for text in ("Hi", "Well?")]}
    assert counted(tmp_path, row) == ["Hi<|stop|>", "Well?<|stop|>"]


def test_a_turn_of_weight_zero_or_in_the_prompt_is_only_context(tmp_path):
    row = turns("a", "One", "b", "Two")
    split = {"prompt": row["messages"][:3], "completion": row["messages"][3:]}
    assert counted(tmp_path, split) == ["Two<|stop|>"]
    row["messages"][3]["weight"] = 0
    assert counted(tmp_path, row) == ["One<|stop|>"]


def test_a_prompt_and_a_completion_are_two_turns(tmp_path):
    one, other = read(tmp_path, [{"prompt": "a", "completion": "b"}, turns("a", "b")])
    assert one == other


def test_without_a_template_a_completion_follows_its_prompt(tmp_path):
    row = {"prompt": "2 + 2 =", "completion": " four"}
    assert read(tmp_path, [row], tokenizer="bytes") == [([*b"2 + 2 = four\n"], [" four\n"])]
    assert counted(tmp_path, row, None) == [" four<|stop|>"]
    with pytest.raises(UsageError, match=r"chat\.jsonl, line 1 holds messages.*no chat template"):
        read(tmp_path, [turns("a", "b")], None)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('No system prompts') }}", "refused by the chat.*No system prompts"),
        ("{% for", "refused by the chat template: TemplateSyntaxError"),
        (CHATML.replace("{{ m.content }}", "{{ m.content }} of {{ loop.length }}"), "can't tell"),
        (CHATML.replace("in messages %}", "in messages if m.role == 'user' %}"), "no token of"),
    ],
)
def test_a_template_that_cannot_be_followed_is_never_guessed_at(tmp_path, template, cause):
    with pytest.raises(UsageError, match=rf"chat\.jsonl, line 1 .*{cause}"):
        read(tmp_path, [turns("ask", "answer")], template)


def test_a_control_token_that_transformers_would_defuse_is_refused(tmp_path):
    config = save_chat_tokenizer(tmp_path) / "tokenizer_config.json"
    config.write_text(config.read_text().replace("{", '{"sanitize_control_tokens": true, ', 1))
    assert counted(tmp_path, turns("a", "b"), tokenizer=tmp_path) == ["b<|stop|>"]
    with pytest.raises(UsageError, match=r"line 1 spells out <\|stop\|>"):
        counted(tmp_path, turns("a<|stop|>", "b"), tokenizer=tmp_path)


@pytest.mark.network
def test_a_real_template(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows, theirs = random_rows(50), AutoTokenizer.from_pretrained(name)
    for row, (ids, texts) in zip(rows, read(tmp_path, rows, tokenizer=name), strict=True):
        assert ids == theirs.apply_chat_template(row["messages"])["input_ids"]
        said = [m["content"] + "<|im_end|>" for m in row["messages"] if m["role"] == "assistant"]
        assert texts == said
