"""Everything in a chat row reaches its sample, or the row is refused."""

import csv
import gc
import json
import time

import pytest

from orthotrain import UsageError, load_tokenizer
from tests.data.chats import TEMPLATES, counted, read, save_chat_tokenizer, turns, write_rows
from tests.data.corpora import load

CHATML = TEMPLATES["chatml"]


def printing(body):
    """ChatML, with this in the place of a message's content."""
    return CHATML.replace("{{ m.content }}", body)


def with_calls(arguments, content="{{ m.content }}"):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}" + arguments + "{% endfor %}"
    return "{{ tools | tojson if tools }}" + printing(content + calls)


WITH_TOOLS = with_calls("{{ c.function.arguments | tojson }}")
CUTS_REASONING = printing("{{ m.content.split('</think>')[-1] }}")
FUNCTION = {"name": "weather", "description": "Looks outside", "parameters": {}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLED = {"name": "weather", "arguments": {"city": "Köln", "days": 2}}
CALLED_AS_JSON = CALLED | {"arguments": '{"city":"K\\u00f6ln","days":2}'}


def said(role, content=None, **more):
    return {"role": role, "content": content, **more}


def answering(content="Yes", **more):
    return {"messages": [said("user", "Well?"), said("assistant", content, **more)]}


def calling(function=CALLED, **answer):
    answer = answer or {"tool_calls": [{"type": "function", "function": function}]}
    asked = [said("user", "Rain?"), said("assistant", **answer)]
    return {"messages": [*asked, said("tool", "wet"), said("assistant", "Yes")], "tools": TOOLS}


def sharegpt(*pairs):
    return {"conversations": [{"from": role, "value": value} for role, value in pairs]}


def parts(*texts):
    return [{"type": "text", "text": text, "image": None} for text in texts]


def skipping(**flag):
    row = turns("a", "Bad", "b", "Good")
    row["messages"][1] |= flag
    return row


PLAIN, KIND = turns("Well?", "Yes"), turns("Well?", "Yes", system="Be kind")
PAIR, SUMMED = {"prompt": "Well?", "completion": "Yes"}, turns("Add\n\n2 3", "5")
ALPACA = {"instruction": "Add", "input": "2 3", "output": "5"}
SHAPES = {
    "sharegpt": (sharegpt(("system", "Be kind"), ("human", "Well?"), ("gpt", "Yes")), KIND),
    "sharegpt_tools": (
        sharegpt(
            *(("human", "Rain?"), ("function_call", json.dumps(CALLED))),
            *(("observation", "wet"), ("gpt", "Yes")),
        )
        | {"tools": json.dumps(TOOLS)},
        calling(),
    ),
    "alpaca": (ALPACA, SUMMED),
    "alpaca_no_input": ({"instruction": "Well?", "input": "", "output": "Yes"}, PLAIN),
    "alpaca_text": (ALPACA | {"text": "### Instruction:\nAdd\n2 3\n### Response:\n5"}, SUMMED),
    "alpaca_prompt": (ALPACA | {"prompt": "### Task:\nAdd\n2 3\n### Output:\n5"}, SUMMED),
    "alpaca_asked": (ALPACA | {"prompt": "Add 2 3:"}, turns("Add 2 3:", "5")),
    "unnamed_index": ({"": "0"} | ALPACA, SUMMED),
    "roles": (sharegpt(("User", "Well?"), ("bing", "Yes")), PLAIN),
    "trainable": (skipping(trainable=False), skipping(weight=0)),
    "switch": (PLAIN | {"chat_template_kwargs": {"reasoning_effort": "low"}}, PLAIN),
    "input": ({"prompt": "Add", "input": "2 3", "completion": "5"}, SUMMED),
    "pair_text": (PAIR | {"text": "Well? Yes"}, PLAIN),
    "system": (PLAIN | {"system": "Be kind"}, KIND),
    "system_twice": (KIND | {"system": "Be kind"}, KIND),
    "parts": (turns(parts("We", "ll?"), parts("Yes")), PLAIN),
    "json": ({"messages": json.dumps(PLAIN["messages"])}, PLAIN),
    "json_pair": (
        {k: json.dumps([x]) for k, x in zip(PAIR, PLAIN["messages"], strict=True)},
        PLAIN,
    ),
    "metadata": (PLAIN | {"id": 3, "source": "web", "label": True, "prompt": "Well?"}, PLAIN),
    "empty": (answering(tool_calls=[], function_call=None) | {"tools": [], "images": []}, PLAIN),
    "arguments": (calling(CALLED_AS_JSON), calling()),
    "function_call": (
        calling(function_call=CALLED_AS_JSON) | {"tools": None, "functions": [FUNCTION]},
        calling(),
    ),
    "train": (skipping(train=False), skipping(weight=0)),
    "masked": (skipping(masked=True), skipping(weight=0)),
    "reasoning": (answering(thinking="Hm"), answering("<think>\nHm\n</think>\n\nYes")),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_row_of_any_shape_gives_what_the_clean_one_gives(tmp_path, name):
    given, clean = read(tmp_path, [*SHAPES[name]], WITH_TOOLS)
    assert given == clean


def test_the_cells_of_a_csv_file_give_what_their_json_gives(tmp_path):
    tokenizer, rows = save_chat_tokenizer(tmp_path / "tokenizer", WITH_TOOLS), [calling(), PLAIN]
    with (tmp_path / "a.csv").open("w", newline="") as stream:
        table = csv.DictWriter(stream, ["messages", "tools", "system", "label"])
        table.writeheader()
        table.writerows({k: json.dumps(x) for k, x in row.items()} for row in rows)
    paths = tmp_path / "a.csv", write_rows(tmp_path / "a.jsonl", rows)
    assert len({load(path, tokenizer=tokenizer).fingerprint for path in paths}) == 1


@pytest.mark.parametrize(
    "template",
    [
        WITH_TOOLS,
        with_calls("{{ '' + c.function.arguments }}"),
        with_calls("{{ c.function.arguments }}"),
        with_calls("{{ c.function.arguments | tojson }}", "{{ '' + m.content }}"),
    ],
)
def test_a_call_is_learned_as_json_however_the_template_takes_it(tmp_path, template):
    for _, (call, answer) in read(tmp_path, [calling(), calling(CALLED_AS_JSON)], template):
        arguments = call.removeprefix("weather").removesuffix("<|stop|>")
        assert (json.loads(arguments), answer) == (CALLED["arguments"], "Yes<|stop|>")


def whole_text(folder, row, template):
    [(ids, _)] = read(folder, [row], template)
    return load_tokenizer(folder / "tokenizer").decode(ids)


def test_a_system_prompt_that_is_printed_only_before_an_answer_is_kept(tmp_path):
    template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[ASK]"
        "{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}"
        "{{ m.content }}[/ASK]{% else %}{{ m.content }}<|stop|>{% endif %}{% endfor %}"
    )
    row = turns("a", "One", "b", "Two", system="Be kind")
    expected = "[ASK]a[/ASK]One<|stop|>[ASK]Be kind\n\nb[/ASK]Two<|stop|>"
    assert whole_text(tmp_path, row, template) == expected
    assert counted(tmp_path, row, template) == ["One<|stop|>", "Two<|stop|>"]


@pytest.mark.parametrize(("unknown", "role"), [("developer", "system"), ("other", "developer")])
def test_a_developer_is_the_system_to_a_template_that_knows_none(tmp_path, unknown, role):
    template = CHATML.replace("in messages %}", f"in messages if m.role != '{unknown}' %}}")
    row = {"messages": [said("developer", "Be kind"), *PLAIN["messages"]]}
    assert f"<|start|>{role}\nBe kind<|stop|>" in whole_text(tmp_path, row, template)


def test_content_is_given_as_parts_to_a_template_that_takes_only_those(tmp_path):
    template = printing("{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert read(tmp_path, [KIND], template) == read(tmp_path, [KIND])


@pytest.mark.parametrize("key", ["content", "reasoning_content", "thinking", "reasoning"])
def test_only_the_reasoning_of_earlier_turns_may_be_dropped(tmp_path, key):
    row = turns("a", "One", "b", "Two")
    first, last = row["messages"][1::2]
    first[key] = "<think>Old</think>One" if key == "content" else "Old"
    last[key] = "<think>\nNew\n</think>\n\nTwo" if key == "content" else "New"
    expected = ["One<|stop|>", "<think>\nNew\n</think>\n\nTwo<|stop|>"]
    assert counted(tmp_path, row, CUTS_REASONING) == expected
    if key != "content":
        template = printing("{{ m.reasoning_content + ': ' if loop.last }}{{ m.content }}")
        template = template.replace("if loop.last", "if loop.last and m.reasoning_content")
        assert counted(tmp_path, row, template) == ["One<|stop|>", "New: Two<|stop|>"]


NO_SYSTEM = CHATML.replace("in messages %}", "in messages if m.role != 'system' %}")
SECOND = {"function": {"name": "weather", "arguments": {"city": "Köln", "days": 3}}}


@pytest.mark.parametrize(
    ("row", "template", "cause"),
    [
        (turns("a", "b", system="a"), NO_SYSTEM, "lose the content of the system message 'a'"),
        (turns("one two three", "b"), printing("{{ m.content[:9] }}"), "lose the content"),
        (answering("a x b"), printing("{{ m.content | replace('x', '') }}"), "lose the content"),
        (
            answering(reasoning_content="Yes"),
            printing("{{ m.reasoning_content if m.tool_calls }}{{ m.content }}"),
            "lose the reasoning",
        ),
        (
            answering("<think>Hm</think>Yes"),
            printing("</think>{{ m.content.split('</think>')[-1] }}"),
            "lose the reasoning",
        ),
        (PLAIN | {"tools": TOOLS}, CHATML, 'lose its "tools"'),
        (PLAIN | {"tools": TOOLS}, "{{ tools[0].function.name if tools }}" + CHATML, "a part of"),
        (PLAIN | {"documents": [{"text": "Yes"}]}, CHATML, 'lose its "documents"'),
        (calling() | {"tools": None}, CHATML, "lose the tool_calls"),
        (calling(), with_calls(""), "lose the tool_calls"),
        (
            calling(tool_calls=[{"function": CALLED}, SECOND]),
            WITH_TOOLS.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"),
            "lose the tool_calls",
        ),
        (calling(CALLED | {"arguments": '{"city": '}), WITH_TOOLS, "not valid JSON"),
        (answering(tool_calls=[{}]), WITH_TOOLS, 'with no "name"'),
        (answering("", refusal="I won't"), CHATML, "lose the refusal"),
        (answering([{"type": "image_url", "image_url": {}}]), CHATML, "must be a string or a"),
        (answering(train=False), CHATML, "no message of the assistant's"),
        (answering(weight=0.5), CHATML, "Use 0 or 1"),
        (PAIR | {"label": False}, CHATML, 'false as its "label"'),
        (PAIR | {"label": "False"}, CHATML, 'as its "label"'),
        (PLAIN | {"weight": 2}, CHATML, '2 as its "weight"'),
        (PAIR | {"text": "Other"}, CHATML, "set data.field=text"),
        (PLAIN | {"text": "Other"}, CHATML, "set data.field=text"),
        (PLAIN | {"input": "2 3"}, CHATML, 'has "input" beside'),
        (ALPACA | {"history": [["Hello", "Hi"]]}, CHATML, 'has "history" beside'),
        (PLAIN | {"images": ["a.png"]}, CHATML, 'has "images"'),
        (PLAIN | {"chat_template_kwargs": {"chat_template": "a"}}, CHATML, "of Transformers"),
        (PAIR | {"label": -1}, CHATML, '-1 as its "label"'),
        (PLAIN | {"kto_tag": False}, CHATML, 'false as its "kto_tag"'),
        (answering(train_on_turn=False), CHATML, "may say whether to learn"),
        (answering(mask=True), CHATML, "may say whether to learn"),
        (PAIR | {"text": "A passage in which Yes is found"}, CHATML, "set data.field=text"),
        (
            PLAIN | {"chat_template_kwargs": {"custom_instructions": "Speak as a zebra would"}},
            CHATML,
            'lose its "custom_instructions"',
        ),
        (PAIR | {"system": "Be kind"}, None, "no chat template"),
    ],
)
def test_a_row_that_would_lose_something_is_refused(tmp_path, row, template, cause):
    with pytest.raises(UsageError, match=rf"chat\.jsonl, line 1\b.*{cause}"):
        read(tmp_path, [row], template)


@pytest.mark.parametrize("content", [None, ""])
def test_the_time_for_a_chat_with_tools_grows_as_its_length_does(tmp_path, content, request):
    gc.disable()  # a collection's time depends on what earlier tests have left
    request.addfinalizer(gc.enable)
    template = with_calls("{{ c.function.arguments | tojson }}", "{{ m.content or '-' }}")
    template = template.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")
    tokenizer = save_chat_tokenizer(tmp_path / "tokenizer", template)

    def seconds(size):
        row = calling(content=content, tool_calls=[{"function": CALLED}])
        row["messages"] *= size // 4
        began = time.process_time()
        assert len(counted(tmp_path, row, tokenizer=tokenizer)) == size // 2
        return time.process_time() - began

    seconds(4)  # imports
    assert seconds(2000) < 15 * seconds(200)


@pytest.mark.parametrize(
    "fields",
    [
        {"answer": "zebra"},
        {"answer": 977},
        {"rejected": [{"role": "assistant", "content": "zebra"}]},
        {"rejected_response": "zebra"},
        {"systemMessage": "zebra"},
        {"passages": ["zebra"]},
        {"choices": ["zebra", "horse"]},
        {"setting": "你是一匹斑马所以要像斑马一样说话"},
        {"setting": "You are a zebra, and speak like one."},
    ],
    ids=str,
)
def test_an_unknown_field_that_holds_content_is_refused(tmp_path, fields):
    with pytest.raises(UsageError, match=f'line 1 has "{next(iter(fields))}" beside'):
        read(tmp_path, [turns("Hi", "Hello") | fields])
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "Hi", "completion": "Hello"} | fields] * 2)
    with pytest.raises(UsageError, match=f'line 1 has "{next(iter(fields))}" beside'):
        load(path)


def test_metadata_and_fields_that_repeat_the_conversation_change_nothing(tmp_path):
    long = "Scraped from the forum on a Monday"
    fields = {"prompt_id": "a1", "source": long, "metadata": {"x": long}, "answer_score": 4.5}
    fields |= {"turn": 3, "region": "north", "answer": "Hello", "num_responses": 7}
    fields |= {"subtopic": long, "description": long, "constraints": [long], "reasoning": "off"}
    fields |= {"prompt": "hi", "checks": [{"flagged": False}], "response_format": "text"}
    row = turns("Hi", "Hello")
    row["messages"][0] |= {"hashed_ip": "ab12", "header": {"agent": long}, "text": "Hi"}
    row["messages"][1] |= {"id": "m2", "created_at": "Monday", "metadata": {"x": long}, "rank": 1}
    assert read(tmp_path, [row | fields]) == read(tmp_path, [turns("Hi", "Hello")])


def test_with_no_template_an_instruction_is_a_prompt_unless_a_text_has_written_it_out(tmp_path):
    def first(row):
        return load(write_rows(tmp_path / "a.jsonl", [row] * 2))

    pair = first({"prompt": "Add\n\n2 3\n\n", "completion": "5"})
    assert first(ALPACA).fingerprint == pair.fingerprint
    written = {"text": "### Instruction:\nAdd\n### Input:\n2 3\n### Response:\n5"}
    assert first(ALPACA | written).fingerprint == first(written).fingerprint


def test_only_what_is_trained_on_decides_where_a_completion_stops(tmp_path):
    lines = PAIR | {"completion": "a\nb"}
    one = write_rows(tmp_path / "one.jsonl", [PAIR] * 2)
    several = write_rows(tmp_path / "several.jsonl", [PAIR, lines])
    assert load(one, val_path=several).stop_ids == [ord("\n")]
    corpus = load(several, val_path=one)
    assert (corpus.stop_ids, bytes(corpus.train[0].tokens)) == ([3], b"Well?Yes\3Well?a\nb\3")


@pytest.mark.parametrize("number", [0, 1])
def test_unknown_text_in_a_message_is_refused_unless_the_template_prints_it(tmp_path, number):
    row = turns("Hi", "Hello")
    row["messages"][number]["aside"] = "zebra"
    with pytest.raises(UsageError, match="line 1 would lose the aside of"):
        read(tmp_path, [row])
    template = TEMPLATES["chatml"].replace("{{ m.content }}", "{{ m.aside }} {{ m.content }}")
    assert ("zebra" in read(tmp_path, [row], template)[0][1][0]) == (number == 1)
