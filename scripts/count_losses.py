"""Counts the causal types of the installed Transformers that fine-tune as Transformers computes.

    python scripts/count_losses.py [TYPE ...]

Each type is shrunk and saved, and takes one step on packed conversations, on the CPU in fp32. The
loss and the gradient's norm are compared with Transformers' own, one conversation at a time. Then
its export must give the tuned model's logits, and its greedy tokens.
"""

import json
import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from count_patches import of_each_type
from torch.nn.functional import cross_entropy

import orthotrain
from orthotrain_transformers import loading
from orthotrain_transformers.huggingface.export import export_run
from orthotrain_transformers.library import error_summary, quiet
from orthotrain_transformers.shrinking import shrunken

LOSS_BOUND, BOUND = 2e-5, 1e-3  # relative: on the loss, and on the norm and the logits
WORDS = [f"w{number}" for number in range(40)]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def save_base(model_type: str, folder: Path) -> Any:
    """Returns the class. Fresh weights would hide a leak, since their attention is uniform."""
    config, kind = loading.load(f"{model_type}:causal")
    model = shrunken(loading.completed(config, kind), kind)
    torch.manual_seed(0)
    for weight in (x for x in model.parameters() if x.ndim > 1 and x.is_floating_point()):
        noise = 0.5 * weight.shape[-1] ** -0.5 * torch.randn_like(weight)
        weight.data += noise.where(weight != 0, 0)  # loading may clear the padding token's row
    model.save_pretrained(folder)
    return kind


def save_conversations(path: Path) -> None:
    draw = random.Random(0)

    def turn(role: str) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=draw.randint(1, 9)))}

    rows = ({"messages": [turn("user"), turn("assistant")]} for _ in range(20))
    path.write_text("\n".join(map(json.dumps, rows)))


def save_tokenizer(folder: Path) -> None:
    """A model may give its first few ids a meaning, so no word has them."""
    names = [*(f"<{number}>" for number in range(8)), "<end>", "user", "assistant", *WORDS]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(names)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def own_step(model: Any, batch: orthotrain.Batch) -> tuple[float, float]:
    """The loss and its gradient's norm."""
    total, count = 0.0, (batch.targets != -100).sum()
    for tokens, targets, documents in zip(*batch.tensors.values(), strict=True):
        for own in documents == documents.unique()[:, None]:
            if (targets[own] != -100).any():
                logits = model(input_ids=tokens[own][None], use_cache=False).logits[0]
                loss = cross_entropy(logits, targets[own], reduction="sum") / count
                loss.backward()
                total += loss.item()
    norms = [x.grad.norm() for x in model.parameters() if x.grad is not None]
    return total, torch.stack(norms).norm().item()


@torch.no_grad()
def export_fault(session: orthotrain.Session, kind: Any, folder: Path) -> str | None:
    run, out = str(session.save(folder / "run")), folder / "out"
    export_run(run, out, best=False, dtype="fp32", as_decoder=False, trust_code=False)
    model, tokens = session.model.eval(), session.batch(1).tokens[0, :5].tolist()
    tokens += orthotrain.generate(model, tokens, max_tokens=6, sequence_length=48, temperature=0)
    tuned, given = kind.from_pretrained(out, attn_implementation="eager"), torch.tensor([tokens])
    theirs = tuned(input_ids=given, use_cache=False).logits
    if not (model(given) - theirs).abs().max() <= BOUND * theirs.abs().max():
        return "the export's logits differ"
    return None if theirs[0, 4:-1].argmax(1).tolist() == tokens[5:] else "the sample differs"


def outcome(kind: Any, folder: Path) -> tuple[str, str]:
    data = f"data.path={folder}/chats.jsonl", f"data.tokenizer={folder}/tokenizer"
    shape = "model.sequence_length=48", "trainer.batch_size=2", "trainer.device=cpu"
    try:
        config = orthotrain.load_config(f"init_from={folder}/base", *data, *shape)
        session = orthotrain.Session(config)
    except orthotrain.UsageError as error:
        return "refused", error_summary(error)
    theirs = kind.from_pretrained(folder / "base", attn_implementation="eager")
    for name, x in session.model.named_parameters():
        if not x.requires_grad:  # `from_pretrained` thaws a table that its class has frozen
            theirs.get_parameter(name.removeprefix("model.")).requires_grad_(False)
    loss, norm = own_step(theirs, session.batch(1))
    metrics = session.step()
    errors = abs(metrics["train/loss"] / loss - 1), abs(metrics["train/grad_norm"] / norm - 1)
    detail = "The loss is {:.0e} off, and the norm {:.0e}.".format(*errors)
    if not (errors[0] <= LOSS_BOUND and errors[1] <= BOUND):
        return "wrong", detail
    left_out = ", ".join(getattr(session.model, "left_out", ())) or "nothing"
    try:
        fault = export_fault(session, kind, folder)
    except Exception as error:
        fault = error_summary(error)
    return ("equal, but not exported", fault) if fault else ("equal", f"{detail} Off: {left_out}.")


def outcome_of(model_type: str) -> str:
    with tempfile.TemporaryDirectory() as name, quiet():
        kind = save_base(model_type, (folder := Path(name)) / "base")
        save_tokenizer(folder / "tokenizer")
        save_conversations(folder / "chats.jsonl")
        try:
            verdict, detail = outcome(kind, folder)
        except Exception as error:
            verdict, detail = "crashed", error_summary(error)
    print(f"{model_type}: {verdict}. {detail}", flush=True)
    return verdict


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    print(Counter(of_each_type(outcome_of)))
