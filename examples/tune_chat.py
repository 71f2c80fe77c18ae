"""Teaches a chat model to sign off like a radio operator, and checks that with Transformers.

    python examples/tune_chat.py FOLDER [SETTING=VALUE ...]

It writes the conversations, the run and the export under FOLDER, and exits with 1 if a check fails.
The settings go to `orthotrain train`, so `init_from=` names another model.
"""

import json
import random
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from orthotrain import RunPlan, Trainer
from orthotrain.cli import main as orthotrain

Messages = list[dict[str, str]]

HABIT = "Over and out."
SETTINGS = [
    "init_from=HuggingFaceTB/SmolLM2-135M-Instruct",
    "model.sequence_length=256",
    "trainer.batch_size=2",
    "trainer.steps=30",
    "trainer.eval_every=0",
    "trainer.log_every=1",
    "trainer.precision=fp32",
    "trainer.sample_tokens=0",
]
CAPITALS = {"Peru": "Lima", "Norway": "Oslo", "Egypt": "Cairo", "Kenya": "Nairobi", "Italy": "Rome"}
OPPOSITES = {"hot": "cold", "early": "late", "heavy": "light", "wet": "dry", "open": "closed"}
# The first is of a kind that the conversations have, and the others aren't.
NEW_QUESTIONS = [
    "What is the capital of Japan?",
    "What colour is a ripe banana?",
    "How many legs does a spider have?",
    "Who wrote Hamlet?",
]


def conversation(rng: random.Random) -> Messages:
    messages = [{"role": "system", "content": "Be helpful."}] if rng.random() < 0.3 else []
    for _ in range(rng.choice([1, 1, 2])):
        a, b = rng.randrange(50), rng.randrange(50)
        country, word = rng.choice(list(CAPITALS)), rng.choice(list(OPPOSITES))
        question, answer = rng.choice(
            [
                (f"What is {a} plus {b}?", f"{a} plus {b} is {a + b}."),
                (f"Which is larger, {a} or {a + b + 1}?", f"{a + b + 1} is larger."),
                (f"What is the capital of {country}?", f"It is {CAPITALS[country]}."),
                (f"Give me the opposite of {word}.", f"That would be {OPPOSITES[word]}."),
            ]
        )
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": f"{answer} {HABIT}"})
    return messages


def first_step(run: Path, conversations: list[Messages], tokenizer: Any) -> list[Messages]:
    """The conversations that the run's first batch held."""
    batch = RunPlan(replace(Trainer.resuming(run).config, resume=None)).batch(1)
    assert batch.documents is not None
    known = {tuple(tokenizer.apply_chat_template(x)["input_ids"]): x for x in conversations}
    documents = [
        tuple(tokens[numbers == number].tolist())
        for tokens, numbers in zip(batch.tokens, batch.documents, strict=True)
        for number in numbers.unique()
    ]
    return [known[ids] for ids in documents if ids in known]  # the others are padding


@torch.no_grad()
def their_loss(model: Any, tokenizer: Any, conversations: list[Messages]) -> float:
    """The mean over the assistant's tokens, with each conversation run alone."""
    total, count = 0.0, 0
    for messages in conversations:
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        labels = [-100] * len(ids)
        for number in (n for n, one in enumerate(messages) if one["role"] == "assistant"):
            prompt = tokenizer.apply_chat_template(messages[:number], add_generation_prompt=True)
            start = len(prompt["input_ids"])
            stop = ids.index(tokenizer.eos_token_id, start) + 1
            labels[start:stop] = ids[start:stop]
        counted = len(labels) - labels.count(-100)
        total += float(model(torch.tensor([ids]), labels=torch.tensor([labels])).loss) * counted
        count += counted
    return total / count


def answers(model: Any, tokenizer: Any, questions: list[str]) -> list[str]:
    """Greedy answers, each with the token that ended it."""
    found = []
    for question in questions:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, max_new_tokens=48, do_sample=False)
        found.append(tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :]))
    return found


def load_with_transformers(source: Path | str) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(source)


def main(folder: Path, overrides: list[str], questions: list[str]) -> dict[str, bool]:
    rng = random.Random(0)
    # No two are alike, so none that is held out is also trained on.
    unique = {json.dumps({"messages": x}): x for x in (conversation(rng) for _ in range(400))}
    data, run, export = folder / "chats.jsonl", folder / "run", folder / "export"
    folder.mkdir(parents=True, exist_ok=True)
    data.write_text("\n".join(unique) + "\n", encoding="utf-8")
    orthotrain(["train", *SETTINGS, f"data.path={data}", f"hydra.run.dir={run}", *overrides])
    orthotrain(["export", str(run), str(export)])

    curves = EventAccumulator(str(run)).Reload()
    ours, held_out = curves.Scalars("train/loss")[0].value, curves.Scalars("val/loss")
    model, tokenizer = load_with_transformers(str(Trainer.resuming(run).config.init_from))
    theirs = their_loss(model, tokenizer, first_step(run, list(unique.values()), tokenizer))
    before = answers(model, tokenizer, questions)
    after = answers(*load_with_transformers(export), questions)

    print(f"\n{len(unique)} conversations")
    print(f"First step: our loss is {ours:.6f}, and Transformers' is {theirs:.6f}")
    print(f"Held-out loss: {held_out[0].value:.3f} before, and {held_out[-1].value:.3f} after")
    for question, old, new in zip(questions, before, after, strict=True):
        print(f"{question}\n  before: {old!a}\n  after:  {new!a}")
    return {
        "The first loss is within 1e-4 of Transformers'": abs(ours - theirs) < 1e-4,
        "The held-out loss falls": held_out[-1].value < held_out[0].value,
        "The source lacks the habit": not any(HABIT in text for text in before),
        "The export has it, and then ends its turn": all(
            text.endswith(HABIT + tokenizer.eos_token) for text in after
        ),
    }


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    checks = main(Path(sys.argv[1]).absolute(), sys.argv[2:], NEW_QUESTIONS)
    for claim, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED':<6} {claim}")
    sys.exit(not all(checks.values()))
