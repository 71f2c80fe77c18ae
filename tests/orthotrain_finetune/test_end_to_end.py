"""A real model learns one habit from chats and another from pairs, and its export has both."""

import pytest
import transformers

from orthotrain.cli import main
from tests.data.chats import turns, write_rows

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINGS = "cat dog tree river book chair cloud stone apple horse lamp road ship bird coin door"
QUESTIONS = [f"What is a {thing}?" for thing in THINGS.split()]
UNSEEN = ["What is a piano?", "What is a bridge?", "What is a spoon?", "What is a tiger?"]


def answers(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for question in UNSEEN:
        asked = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            asked, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, max_new_tokens=24, do_sample=False)
        yield tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.network
def test_lora_and_then_dpo_leave_both_habits_in_the_export(tmp_path):
    def tune(name, rows, *overrides):
        data = f"data.path={write_rows(tmp_path / f'{name}.jsonl', rows)}"
        small = "model.sequence_length=128", "trainer.batch_size=1", "trainer.sample_tokens=0"
        main(["train", f"hydra.run.dir={tmp_path / name}", data, *small, *overrides])
        main(["export", str(tmp_path / name), str(tmp_path / f"{name}-export")])
        return list(answers(tmp_path / f"{name}-export"))

    def answer(question, ending):
        return f"Ahoy! A {question.split()[-1][:-1]} is a common thing. {ending}"

    # The chats always open with "Ahoy!", and mostly end with "Bye."
    endings = "Bye.", "Bye.", "Bye.", "Cheers."
    chats = [turns(x, answer(x, ending)) for x in QUESTIONS for ending in endings]
    pairs = [
        {"prompt": x, "chosen": answer(x, "Cheers."), "rejected": answer(x, "Bye.")}
        for x in QUESTIONS
    ]
    lora = "adapter.rank=16", "trainer.steps=40", "optimizer.lr=2e-3"
    before = tune("lora", chats, f"init_from={BASE}", *lora)
    after = tune(
        "dpo", pairs, f"init_from={tmp_path / 'lora'}", "objective.name=dpo", "trainer.steps=10"
    )
    print(before, after)
    assert all(x.startswith("Ahoy!") and x.endswith("Bye.") for x in before)
    assert all(x.startswith("Ahoy!") and x.endswith("Cheers.") for x in after)
