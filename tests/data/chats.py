"""Chat templates in the manner of each family in common use, and conversations to try them on."""

import json
import random
from itertools import groupby, pairwise

from tokenizers import Tokenizer

from tests.data.corpora import load
from tests.data.families import definition

SPECIAL = ["<|start|>", "<|stop|>", "<|pause|>", "<|first|>"]

_ASK = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TEMPLATES = {
    # ChatML, with a default system prompt and a line end after the end of each turn.
    "chatml": (
        "{% if messages[0].role != 'system' %}<|start|>system\nBe brief.<|stop|>\n{% endif %}"
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|stop|>\n{% endfor %}" + _ASK
    ),
    "generation_markers": (
        "{% for m in messages %}<|start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|stop|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|stop|>{% endif %}{{ '\n' }}{% endfor %}" + _ASK
    ),
    # Content is trimmed, and a whole conversation ends with one more token.
    "trimming": (
        "<|first|>{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|stop|>"
        "{% endfor %}{% if not add_generation_prompt %}<|first|>{% endif %}" + _ASK
    ),
    # The last turn always has a block of reasoning, and the earlier ones lose theirs.
    "reasoning": (
        "{% for m in messages %}<|start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
        "{% set parts = m.content.split('</think>') %}{% if loop.last %}"
        "<think>{{ parts[:-1] | join | replace('<think>', '') }}</think>{% endif %}"
        "{{ parts[-1] }}{% else %}{{ m.content }}{% endif %}<|stop|>\n{% endfor %}" + _ASK
    ),
    # There is no prompt for the assistant, and the system prompt moves to the last user's turn.
    "moving_system": (
        "<|first|>{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}"
        "{% set asked = turns | selectattr('role', 'eq', 'user') | list %}"
        "{% for m in turns %}{% if m.role == 'user' %}[ASK] "
        "{% if m is sameas asked[-1] and messages[0].role == 'system' %}"
        "{{ messages[0].content }}\n\n{% endif %}{{ m.content }} [/ASK]"
        "{% else %}{{ m.content }}<|stop|>{% endif %}{% endfor %}"
    ),
    "ignores_the_prompt": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|stop|>\n{% endfor %}"
    ),
}
WORDS = ["the", "type", "of", "an", "is", "42", "café", "日本", "user", "assistant", ".", "\n"]


def save_chat_tokenizer(folder, template=TEMPLATES["chatml"], family="gpt2"):
    tokenizer = Tokenizer.from_str(definition(family))
    tokenizer.add_special_tokens(SPECIAL)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|stop|>"}
    settings |= {"chat_template": template} if template else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def turns(*contents, system=None):
    """A row in which the user and the assistant take turns."""
    messages = [{"role": "system", "content": system}] if system else []
    for number, content in enumerate(contents):
        messages.append({"role": "assistant" if number % 2 else "user", "content": content})
    return {"messages": messages}


def random_rows(count, seed=0, most_words=6):
    """Each starts with its own number, so that no two are alike."""
    draw = random.Random(seed)

    def words():
        return " ".join(["so", *draw.choices(WORDS, k=draw.randint(0, most_words)), "it"])

    return [
        turns(
            f"{number} {words()}",
            *(words() for _ in range(draw.choice([1, 1, 3]))),
            system=draw.choice([None, words()]),
        )
        for number in range(count)
    ]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(folder, rows, template=TEMPLATES["chatml"], family="gpt2", tokenizer=None, **settings):
    """For each row: its ids, and the text of each run of them that counts."""
    tokenizer = tokenizer or save_chat_tokenizer(folder / "tokenizer", template, family)
    corpus = load(write_rows(folder / "chat.jsonl", rows * 2), tokenizer=tokenizer, **settings)
    chats, found = corpus.parts[0].examples, []
    for first, stop in pairwise(chats.bounds[: len(rows) + 1]):
        ids, counted = chats.tokens[first:stop].tolist(), chats.counted[first:stop]
        runs = groupby(zip(ids, counted, strict=True), lambda pair: pair[1])
        texts = [corpus.tokenizer.decode(x for x, _ in run) for counts, run in runs if counts]
        found.append((ids, texts))
    return found


def counted(folder, row, template=TEMPLATES["chatml"], **options):
    return read(folder, [row], template, **options)[0][1]
