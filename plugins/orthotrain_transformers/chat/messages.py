"""Turns a row of chat data, in any of the shapes that data sets have, into one `Conversation`.

A field that isn't read must repeat a part of the conversation, unless it is metadata like an `id`.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from orthotrain import UsageError

Row = dict[str, Any]
Message = dict[str, Any]

ROLES = "system", "developer", "user", "assistant", "tool", "ipython"
REASONING = "reasoning_content", "thinking", "reasoning"  # a message's keys for it

_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation"), "tool"),
}
_LISTS = "messages", "conversations", "conversation"
_QUESTIONS = "prompt", "instruction"
_INPUTS = "input", "context"  # they follow the question, after an empty line
_ANSWERS = "completion", "output", "response"
_SYSTEM = "system", "system_prompt"
_OPTIONS = "tools", "functions", "documents", "chat_template_kwargs"
# False in one of these means "don't learn it".
_FLAGS = (
    *("weight", "train", "training", "trainable", "learn", "loss", "loss_mask"),
    *("label", "kto_tag", "correct", "is_correct"),
)
_UNREADABLE = "image", "images", "audio", "audios", "video", "videos", "train_detail"

# Any other field is known by the words of its name, in the singular.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ASKING = {
    *("prompt", "instruction", "input", "context", "history", "system", "question", "query"),
    *("problem", "passage", "document", "background", "user", "human", "reasoning", "thinking"),
    *("choice", "option", "prefix", "suffix", "hint"),
}
_ANSWERING = {
    *("message", "conversation", "dialog", "dialogue", "content", "completion", "output"),
    *("response", "answer", "reply", "chosen", "rejected", "solution", "assistant", "target"),
    *("rationale", "explanation", "thought", "cot"),
}
_DESCRIBING = {
    *("id", "uid", "uuid", "idx", "index", "hash", "name", "title", "source", "origin", "url"),
    *("path", "file", "dataset", "subset", "split", "license", "author", "annotator", "model"),
    *("type", "kind", "category", "topic", "domain", "tag", "task", "lang", "language", "country"),
    *("score", "rating", "reward", "quality", "difficulty", "count", "length", "len", "token"),
    *("time", "timestamp", "date", "at", "created", "version", "note", "comment", "reason"),
    *("status", "info", "meta", "metadata", "description", "annotation", "moderation", "keyword"),
    *("licence", "citation", "copyright", "identifier", "fingerprint", "ip", "header", "state"),
    *("format", "style", "mode", "level", "config", "generator", "usage", "markdown", "subject"),
    *("constraint", "skill", "intent", "sentiment", "emotion"),
}
# A truth value under such a word may mean either "learn this message" or the opposite.
_SWITCHING = {"train", "training", "learn", "loss", "mask", "skip", "ignore", "exclude"}
_LONGEST_LABEL = 4  # words. Under a name that says nothing, more than this is taken for content.
_SPOKEN_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|\S+")  # some scripts have no spaces
_MESSAGE_KEYS = "role", "from", "content", "tool_calls", "tools", "masked", *REASONING, *_FLAGS

_MESSAGE_HINT = 'Each message must be an object such as {"role": "user", "content": "..."}.'


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # each has a `role`, and a string as any `content`
    counted: list[int]  # the numbers of the assistant's messages that count in the loss
    options: dict[str, Any] = field(default_factory=dict)  # for the template, such as `tools`
    beside: dict[str, list[str]] = field(default_factory=dict)  # the texts of other fields
    is_completion: bool = False  # just a prompt and its completion, so it needs no template
    separator: str = ""  # what goes between those two if there is none


def is_conversation(row: Row, field: str | None, *, has_template: bool = True) -> bool:
    """Whether a row is chat data. `field` is `data.field`, and a string there is text.

    With no template to write a conversation out, a `text` that has done so is read instead.
    """
    row = _without_nulls(row)
    if field is None and not has_template and _is_text(row.get("text")) and "completion" not in row:
        with suppress(UsageError):
            context, turns = _take_messages(dict(row), None, "")
            if _writes_out(row["text"], context + turns):
                return False
    if field in row or field not in (None, "text"):
        return _is_messages(row.get(field or ""))
    if "text" not in row:
        return any(name in row for name in (*_LISTS, *_QUESTIONS, "completion"))
    has_pair = _first(row, _QUESTIONS) and _first(row, _ANSWERS)
    return bool(has_pair) or any(_is_messages(row.get(name)) for name in ("text", *_LISTS))


def read_conversation(row: Row, field: str | None, where: str) -> Conversation:
    """`where` is the row's file and line, for a refusal."""
    row = _without_nulls(row)
    _refuse_unreadable(row, where)
    for name in filter(row.__contains__, _FLAGS):
        if _is_off(row[name]) or (name == "weight" and _flag(row[name]) not in (None, 1)):
            raise UsageError(
                f'{where} has {json_excerpt(row[name])} as its "{name}", but every row is learned '
                "from alike. Take the row out, or rename the field if it means something else."
            )
    is_chosen = field not in (None, "text")
    given = [row.get("prompt"), row.get("completion")]
    is_pair = _is_text(row.get(_first(row, _QUESTIONS))) and not (is_chosen or _first(row, _LISTS))
    context, turns = _take_messages(row, field if is_chosen else None, where)
    for system in (row[name] for name in _SYSTEM if row.get(name)):
        first = _message({"role": "system", "content": system}, f"{where}: its system prompt")
        if first["content"] != (context + turns)[0].get("content"):
            context.insert(0, first)
    messages = context + turns
    counted = [n for n in range(len(context), len(messages)) if _counts(messages[n])]
    if not counted:
        raise UsageError(f"{where} has no message of the assistant's to learn from.")
    if not is_chosen:
        _refuse_other_text(row.get("text"), messages, where)
    read = "text", *_SYSTEM, *_OPTIONS, *_FLAGS
    others = [name for name in row if name not in read and _is_content(name, row[name], is_chosen)]
    beside = {name: _said(row[name]) for name in others}
    options = _options(row, where)
    is_pair = is_pair and not options and [[*one] for one in messages] == [["role", "content"]] * 2
    separator = "" if [one.get("content") for one in messages] == given else "\n\n"
    return Conversation(messages, counted, options, beside, is_pair, separator)


def other_keys(message: Message) -> list[str]:
    """Those that may hold text for the model, such as `refusal`, and that few templates print."""
    others = [key for key in message if key not in _MESSAGE_KEYS and not _is_metadata(key)]
    return [key for key in others if message[key] != message.get("content")]


def prose(value: Any) -> list[str]:
    """The strings in some JSON that are too long to be labels."""
    words = (islice(_SPOKEN_WORD.finditer(text), _LONGEST_LABEL, None) for text in strings(value))
    return [text for text, further in zip(strings(value), words, strict=True) if any(further)]


def left_beside(beside: dict[str, list[str]], said: list[str]) -> str | None:
    """Why a row is refused, if one of its other fields holds text that isn't in `said`."""
    whole = _plain(" ".join(said)) if beside else ""
    for name, texts in beside.items():
        if not all(_plain(text) in whole for text in texts):
            return (
                f'has "{name}" beside its conversation, and that would be left out. Put it in a '
                'message, or if it only describes the row, move it into "metadata". To pass over '
                "other answers, name the list of messages in data.field."
            )
    return None


def strings(value: Any, *, keys: bool = False) -> Iterator[str]:
    """Every string in some JSON. With `keys`, also the keys of its objects and its numbers."""
    stack = [value]
    while stack:
        if isinstance(item := stack.pop(), str):
            yield item
        elif isinstance(item, dict):
            stack += [*item, *item.values()] if keys else item.values()
        elif isinstance(item, list):
            stack += item
        elif keys and type(item) in (int, float):
            yield str(item)


def decoded(value: Any) -> Any:
    """Tables often hold a list or an object as a string of JSON. Any other value is unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
    return value


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The object that has the name of a tool or of a call, which most data sets wrap in another."""
    inner = call.get("function")
    return inner if isinstance(inner, dict) else call


def json_excerpt(value: Any) -> str:
    """The start of a value as JSON, for a message."""
    return json.dumps(value, default=repr, skipkeys=True)[:40]


def first_keys(row: Row) -> list[str]:
    return [key[:40] for key in row][:8]


def _take_messages(row: Row, field: str | None, where: str) -> tuple[list[Message], list[Message]]:
    """Takes out of `row` the messages that are only context, and those that may count."""
    name = field or ("text" if _is_messages(row.get("text")) else _first(row, _LISTS))
    question, answer = _first(row, _QUESTIONS), _first(row, _ANSWERS)
    if name and name in row:  # pandas leaves the column of its index unnamed
        return [], _messages(row.pop(name), name, where)
    if field or not (question and answer):
        wanted = f'"{field}"' if field else '"messages", nor both a "prompt" and a "completion"'
        raise UsageError(
            f"{where} has no {wanted}, only {first_keys(row)}. Every row of chat data must be a "
            "conversation. Keep text in files of its own, and mix the two with data.path=[a,b]."
        )
    asked, answered = row.pop(question), row.pop(answer)
    if _is_text(asked):
        inputs = [row.pop(name) for name in _INPUTS if isinstance(row.get(name), str)]
        if _is_text(instruction := row.get("instruction")) and instruction and instruction in asked:
            # The prompt is the instruction written out, in some data sets with the answer too.
            if _is_text(answered) and answered.strip() and asked.strip().endswith(answered.strip()):
                asked = instruction
            else:
                inputs = [one for one in inputs if one not in asked]
        content = "\n\n".join(filter(None, [asked, *(x for x in inputs if x.strip())]))
        asked = [{"role": "user", "content": content}]
    if _is_text(answered):
        answered = [{"role": "assistant", "content": answered}]
    return _messages(asked, question, where), _messages(answered, answer, where)


def _messages(value: Any, name: str, where: str) -> list[Message]:
    if not (isinstance(value := decoded(value), list) and value):
        kinds = "a string, or a list" if name in _QUESTIONS + _ANSWERS else "a list"
        raise UsageError(
            f'{where} has {json_excerpt(value)} as its "{name}", which must be {kinds} of one '
            f"or more messages. {_MESSAGE_HINT}"
        )
    return [
        _message(decoded(one), f'{where}: message {number} of "{name}"')
        for number, one in enumerate(value, start=1)
    ]


def _message(given: Any, which: str) -> Message:
    if not isinstance(given, dict):
        raise UsageError(f"{which} is {json_excerpt(given)}. {_MESSAGE_HINT}")
    message = _without_nulls(given)
    _refuse_unreadable(message, which)
    for ours, sharegpts in ("role", "from"), ("content", "value"):
        if ours not in message and sharegpts in message:
            message[ours] = message.pop(sharegpts)
    if "role" not in message:
        raise UsageError(f'{which} has no "role", only {first_keys(given)}. {_MESSAGE_HINT}')
    if (role := message["role"]) == "function_call" and "content" in message:
        message["function_call"] = message.pop("content")
    message["role"] = _OTHER_ROLES.get(str(role).lower(), str(role).lower())
    if message["role"] not in ROLES:
        raise UsageError(f"{which} has the role {json_excerpt(role)}. Use {', '.join(ROLES)}.")
    if calls := _take_calls(message, which):
        message["tool_calls"] = calls
    for key in _FLAGS:
        if key in message and key != "label" and _flag(message[key]) not in (0, 1):
            raise UsageError(f'{which} has the "{key}" {json_excerpt(message[key])}. Use 0 or 1.')
    for key in message if message["role"] == "assistant" else ():
        is_switch = key not in _MESSAGE_KEYS and _SWITCHING.intersection(_words_of(key))
        if is_switch and _flag(message[key]) in (0, 1):
            raise UsageError(
                f'{which} has "{key}", which may say whether to learn from it. Say that with a '
                '"weight" of 0 or 1, or if it means something else, move it into "metadata".'
            )
    for key in "content", *REASONING:
        if key in message:
            message[key] = _text(message[key], key, which)
    if "content" not in message and not (calls or any(map(message.get, REASONING))):
        if "content" not in given or _counts(message):
            got = "null as its" if "content" in given else "no"
            raise UsageError(f'{which} has {got} "content", which must be a string.')
        message["content"] = ""
    return message


def _text(value: Any, key: str, which: str) -> str:
    """A string, or a list of text parts joined end to end as templates join them."""
    texts = []
    for part in value if isinstance(value, list) else [value]:
        is_part = isinstance(part, dict) and str(part.get("type") or "text").endswith("text")
        if not isinstance(text := part.get("text") if is_part else part, str):
            raise UsageError(
                f'{which} has {json_excerpt(part)} in its "{key}", which must be a string or a '
                'list of parts such as {"type": "text", "text": "..."}.'
            )
        texts.append(text)
    return "".join(texts)


def _take_calls(message: Message, which: str) -> list[dict[str, Any]]:
    """Its `tool_calls`, with any `function_call`, which is the older name for one."""
    calls = _objects(message.pop("tool_calls", None), "tool_calls", which)
    older = _objects(message.pop("function_call", None), "function_call", which)
    calls += [{"type": "function", "function": function_of(one)} for one in older]
    for function in map(function_of, calls):
        if not isinstance(function.get("name"), str):
            raise UsageError(f'{which} has the call {json_excerpt(function)}, with no "name".')
        arguments = decoded(function.get("arguments"))
        if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
            raise UsageError(
                f'{which} has a call with the "arguments" {json_excerpt(arguments)}, which are '
                "not valid JSON."
            )
    return calls


def _options(row: Row, where: str) -> dict[str, Any]:
    options = decoded(row.get("chat_template_kwargs") or {})
    if not isinstance(options, dict):
        raise UsageError(
            f'{where} has {json_excerpt(options)} as its "chat_template_kwargs", which must be '
            "an object."
        )
    tools, functions, documents = (_objects(row.get(name), name, where) for name in _OPTIONS[:3])
    tools += [{"type": "function", "function": function_of(one)} for one in functions]
    return options | {name: x for name, x in (("tools", tools), ("documents", documents)) if x}


def _objects(value: Any, name: str, where: str) -> list[dict[str, Any]]:
    value = decoded(value) or []
    items = [decoded(item) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise UsageError(
            f'{where} has {json_excerpt(value)} as its "{name}". Use a list of objects.'
        )
    return items


def _refuse_unreadable(fields: Row, where: str) -> None:
    for name in filter(fields.__contains__, _UNREADABLE):
        if decoded(fields[name]):
            raise UsageError(
                f'{where} has "{name}", which can\'t be trained on: a sample holds only text, and '
                "a message counts whole or not at all. Take it out."
            )


def _refuse_other_text(text: Any, messages: list[Message], where: str) -> None:
    """Many data sets add the conversation as `text`, in a format of their own. That is no loss."""
    if not (isinstance(text, str) and text.strip()):
        return
    is_a_part = any(_plain(text) in _plain(one.get("content", "")) for one in messages)
    if not (is_a_part or _writes_out(text, messages)):
        raise UsageError(
            f'{where} has a conversation, and a "text" that is not that conversation written out. '
            "To train on the text, set data.field=text. To train on the conversation, name its "
            'list of messages in data.field, or take "text" out.'
        )


def _writes_out(text: str, messages: list[Message]) -> bool:
    """Whether it has each question and answer. A format may put headings between paragraphs."""
    said = [one.get("content", "") for one in messages if one["role"] in ("user", "assistant")]
    whole = _plain(text)
    return all(_plain(part) in whole for content in said for part in content.split("\n\n"))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _is_content(name: str, value: Any, is_chosen: bool) -> bool:
    """Whether a field may be meant for the model. `data.field` chooses among the answers."""
    if _is_metadata(name) or isinstance(value, bool) or value in ("on", "off"):
        return False
    words = _words_of(name)
    is_asked, is_answer = bool(_ASKING.intersection(words)), bool(_ANSWERING.intersection(words))
    if is_chosen:
        return is_asked and not is_answer
    if (is_asked or is_answer) and (len(words) == 1 or _flag(value) is None):
        return True
    return bool(prose(value)) or _is_messages(json.dumps(decoded(value), default=str))


def _is_metadata(name: str) -> bool:
    last = "".join(_words_of(name)[-1:])
    return last in _DESCRIBING or re.sub("^(sub)+", "", last) in _DESCRIBING


def _words_of(name: str) -> list[str]:
    words = (word.lower() for word in _WORD.findall(name))
    return [re.sub("(?<![su])s$", "", re.sub("ies$", "y", word)) for word in words]


def _said(value: Any) -> list[str]:
    """The texts in a field. For a list of messages, those are the contents."""
    if _is_messages(value):
        messages = [one for one in map(decoded, decoded(value)) if isinstance(one, dict)]
        value = [one.get("content") or one.get("value") or [*one.values()] for one in messages]
    return list(strings(decoded(value) and value, keys=True))


def _counts(message: Message) -> bool:
    is_off = any(_is_off(value) for key, value in message.items() if key in _FLAGS)
    return message["role"] == "assistant" and not (is_off or _flag(message.get("masked")))


def _is_off(value: Any) -> bool:
    return value in ("bad", "rejected") or ((flag := _flag(value)) is not None and flag <= 0)


def _flag(value: Any) -> float | None:
    """A truth value or a number, also as a CSV file spells it. It is None for anything else."""
    if isinstance(value, str):
        with suppress(ValueError):
            return float({"true": "1", "false": "0"}.get(value.strip().lower(), value))
    return value if isinstance(value, int | float) else None


def _is_messages(value: Any) -> bool:
    items = decoded(value)
    return isinstance(items, list) and any(
        isinstance(one, dict) and (not isinstance(value, str) or "role" in one or "from" in one)
        for one in map(decoded, items)
    )


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not _is_messages(value)


def _without_nulls(fields: Row) -> Row:
    """Data sets that were once tables give each object every key that another has, as null."""
    return {key: value for key, value in fields.items() if value is not None}


def _first(row: Row, names: tuple[str, ...]) -> str:
    """The first of these fields that the row has, or "". An empty cell yields to a full one."""
    present = [name for name in names if name in row]
    return next(filter(row.get, present), present[0] if present else "")
