"""Which tokens a conversation gets, and which of them count, under each kind of template."""

import json
import resource
import time

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from orthotrain import UsageError
from tests.data.chats import (
    TEMPLATES,
    counted,
    random_rows,
    read,
    save_chat_tokenizer,
    turns,
    write_rows,
)
from tests.data.corpora import load
from tests.data.families import save_tokenizer

CHATML = TEMPLATES["chatml"]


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


def test_trailing_spaces_cost_no_more_renderings(tmp_path, monkeypatch):
    calls, own = [], PreTrainedTokenizerFast.apply_chat_template
    monkeypatch.setattr(
        PreTrainedTokenizerFast,
        "apply_chat_template",
        lambda *args, **options: calls.append(1) or own(*args, **options),
    )

    def renderings(count):
        calls.clear()
        rows = [turns(f"{n}?" + ["", " ", "\n"][n % 3], "Yes") for n in range(count)]
        found = read(tmp_path / str(count), rows)
        assert [texts for _, texts in found] == [["Yes<|stop|>"]] * count
        return len(calls)

    # Each further row is in the file twice, and is rendered plain and with marks.
    assert renderings(12) - renderings(6) == 6 * 2 * 2


def test_the_mask_is_transformers_own_where_the_template_has_markers(tmp_path):
    rows = random_rows(10)
    tokenizer = save_chat_tokenizer(tmp_path / "tokenizer", TEMPLATES["generation_markers"])
    chats = load(write_rows(tmp_path / "a.jsonl", rows), tokenizer=tokenizer).parts[0].examples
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
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|stop|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    assert counted(tmp_path, turns("a", "the type", "b", "of"), template) == [
        " the type<|stop|>",
        " of<|stop|>",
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
    template = CHATML.replace("<|stop|>", "{{ eos_token }}<|endoftext|>")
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
        (CHATML.replace("in messages %}", "in messages if m.role == 'user' %}"), "would lose the"),
    ],
)
def test_a_template_that_cannot_be_followed_is_never_guessed_at(tmp_path, template, cause):
    with pytest.raises(UsageError, match=rf"chat\.jsonl, line 1 .*{cause}"):
        read(tmp_path, [turns("ask", "answer")], template)


@pytest.mark.parametrize("family", ["gpt2", "llama3", "prefix_space", "llama2", "unigram"])
def test_a_control_token_that_is_typed_stays_text(tmp_path, family):
    row = turns("the <|stop|> type", "of <|stop|> an<|start|>")
    folder = save_chat_tokenizer(tmp_path / "tokenizer", family=family)
    (ids, _), (beside_it, _) = read(tmp_path, [row, turns("a", "b")], tokenizer=folder)
    theirs = AutoTokenizer.from_pretrained(folder)
    start, stop = theirs.convert_tokens_to_ids(["<|start|>", "<|stop|>"])
    assert (ids.count(start), ids.count(stop)) == (3, 3)
    assert beside_it == theirs.apply_chat_template(turns("a", "b")["messages"])["input_ids"]
    if family in ("gpt2", "llama3"):  # the others put a space before a text
        plain = theirs.encode("assistant\nof <|stop|> an<|start|>", split_special_tokens=True)
        assert ids[-len(plain) - 3 : -1] == [start, *plain, stop]


def test_a_typed_token_that_the_tokenizer_finds_anyway_is_refused(tmp_path):
    edit_added_token(save_chat_tokenizer(tmp_path), "<|pause|>", normalized=True)
    with pytest.raises(UsageError, match=r"line 1 spells out the control token <\|pause\|>"):
        counted(tmp_path, turns("a<|pause|>", "b"), tokenizer=tmp_path)


def test_a_token_that_opens_a_message_stays_text_even_if_it_is_not_special(tmp_path):
    edit_added_token(save_chat_tokenizer(tmp_path), "<|start|>", special=False)
    [(ids, texts)] = read(tmp_path, [turns("a", "<|start|>")], tokenizer=tmp_path)
    assert (ids.count(600), texts) == (3, ["<|start|><|stop|>"])


def edit_added_token(folder, content, **changes):
    definition = json.loads((folder / "tokenizer.json").read_text())
    next(one for one in definition["added_tokens"] if one["content"] == content).update(changes)
    (folder / "tokenizer.json").write_text(json.dumps(definition))


@pytest.mark.parametrize(
    ("closing", "expected"),
    [
        ("<|pause|>\n", ["One<|pause|>", "Two<|pause|>"]),
        ("<|pause|><|stop|>", ["One<|pause|><|stop|>", "Two<|pause|><|stop|>"]),
        (
            "{{ '<|stop|>' if loop.last or m.role == 'user' else '<|pause|>' }}",
            ["One<|pause|>", "Two<|stop|>"],
        ),
        ("\n", ["One\n<|start|>", "Two\n<|start|>"]),  # only the next message's opening ends it
    ],
)
def test_a_turn_counts_through_the_token_that_stops_it(tmp_path, closing, expected):
    template = CHATML.replace("{{ m.content }}<|stop|>\n", "{{ m.content }}" + closing)
    assert counted(tmp_path, turns("a", "One", "b", "Two"), template) == expected


def test_an_end_that_also_closes_the_reasoning_is_not_learned_as_the_turns(tmp_path):
    body = "{{ m.thinking + '<|pause|>' if m.thinking }}{{ m.content }}"
    ending = "{{ '<|stop|>' if loop.last or m.role == 'user' else '<|pause|>' }}"
    template = CHATML.replace("{{ m.content }}<|stop|>", body + ending)
    row = turns("a", "One", "b", "Two")
    row["messages"][3]["thinking"] = "Hm"
    assert counted(tmp_path, row, template) == ["One", "Hm<|pause|>Two<|stop|>"]


@pytest.mark.parametrize(
    "closing", ["\n", "<|unknown|>", "\n{{ '<|stop|>' if loop.last and m.role != 'user' }}"]
)
def test_a_turn_that_no_token_ends_is_refused(tmp_path, closing):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}" + closing + "{% endfor %}"
    with pytest.raises(UsageError, match=r"line 1 gets no .*token.* (never|wouldn't) stop"):
        counted(tmp_path, turns("a", "One", "b", "Two"), template)


def test_an_end_that_the_tokenizer_splits_is_refused(tmp_path):
    edit_added_token(save_chat_tokenizer(tmp_path), "<|stop|>", single_word=True)
    with pytest.raises(UsageError, match=r"line 1 has a turn whose end.* would never stop"):
        counted(tmp_path, turns("a", "b"), tokenizer=tmp_path)


@pytest.mark.parametrize(
    "runaway",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 'a' * 10**11 }}",
        "{% set x = namespace(s='a') %}{% for _ in range(99) %}{% set x.s = x.s*2 %}{% endfor %}",
        "{{ 'a' * 10**7 }}",
    ],
)
def test_a_template_that_runs_away_is_refused_at_a_limit(tmp_path, runaway):
    limit, began = resource.getrlimit(resource.RLIMIT_AS), time.process_time()
    with pytest.raises(UsageError, match=r"line 1 .* limit of (5 seconds or 512 MiB|4,194,304)"):
        counted(tmp_path, turns("a", "b"), runaway + CHATML)
    assert time.process_time() - began < 9
    assert resource.getrlimit(resource.RLIMIT_AS) == limit


@pytest.mark.network
def test_a_real_template(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows, theirs = random_rows(50), AutoTokenizer.from_pretrained(name)
    for row, (ids, texts) in zip(rows, read(tmp_path, rows, tokenizer=name), strict=True):
        assert ids == theirs.apply_chat_template(row["messages"])["input_ids"]
        said = [m["content"] + "<|im_end|>" for m in row["messages"] if m["role"] == "assistant"]
        assert texts == said
