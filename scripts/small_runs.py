"""What the checks in this folder share: starting small runs, and reading what they leave."""

import json
import logging
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

PATIENCE = 600  # seconds that a check waits for anything, before it calls that a hang

SMALL = (
    "model.layers=2",
    "model.heads=2",
    "model.width=32",
    "model.mlp_width=48",
    "model.sequence_length=32",
    "model.dropout=0.1",
    "model.attention_dropout=0.1",
    "trainer.device=cpu",
    "trainer.batch_size=5",
    "trainer.log_every=1",
    "trainer.eval_tokens=256",
    "trainer.sample_tokens=0",
)
# A program that draws the weights for `write_gpt2(Path("gpt2"))`.
DRAW_GPT2 = (
    "import transformers as t; "
    "t.GPT2LMHeadModel(t.GPT2Config.from_pretrained('gpt2')).save_pretrained('gpt2')"
)


class CheckFailed(Exception):
    pass


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckFailed(otherwise)


class Job:
    """A command in a process group of its own, whose output goes to the file `log`."""

    def __init__(
        self,
        command: Sequence[object],
        log: Path,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.log = log
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                cwd=log.parent,
                env={**os.environ, "OMP_NUM_THREADS": "1", **(environment or {})},
                process_group=0,
            )

    @property
    def output(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace")

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def wait_until(self, condition: Callable[[], object], poll: float = 0.02) -> bool:
        """Returns False if the command ends first."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if self.has_ended:
                return False
            expect(time.monotonic() < deadline, f"The command hangs. See {self.log}")
            time.sleep(poll)
        return True

    def wait(self) -> int:
        self.wait_until(lambda: self.has_ended)
        return self.process.wait()

    def succeed(self) -> None:
        status = self.wait()
        expect(status == 0, f"The command exited with {status}. See {self.log}")

    def family(self) -> list[int]:
        """The ids of the command's process and of its descendants, parents first."""
        family = [] if self.has_ended else [self.process.pid]
        for parent in family:
            with suppress(OSError):  # it has just ended
                for children in Path(f"/proc/{parent}/task").glob("*/children"):
                    family += map(int, children.read_text().split())
        return family

    def kill(self) -> None:
        """SIGKILL the whole family, as a power cut would."""
        for member in self.family():
            with suppress(ProcessLookupError):
                os.kill(member, signal.SIGKILL)
        self.process.wait()


def write_chats(file: Path, exchanges: Iterable[tuple[str, str]]) -> None:
    """A conversation for each question and its answer."""
    with file.open("w", encoding="utf-8") as stream:
        for question, answer in exchanges:
            turns = {"user": question, "assistant": answer}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            print(json.dumps({"messages": messages}), file=stream)


def write_pairs(file: Path, exchanges: Iterable[tuple[str, str]]) -> None:
    """For each question, its answer is preferred to that answer written backwards."""
    with file.open("w", encoding="utf-8") as stream:
        for question, answer in exchanges:
            pair = {"prompt": question, "chosen": answer, "rejected": f"{answer[::-1]}?"}
            print(json.dumps(pair), file=stream)


def write_tokenizer(folder: Path) -> None:
    """A tokenizer with a chat template, whose tokens are ASCII's characters and two markers."""
    tokens = [*map(chr, range(128)), "<start>", "<stop>"]
    vocab = {token: number for number, token in enumerate(tokens)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    markers = [{"id": vocab[x], "content": x, "special": True, **flags} for x in tokens[-2:]]
    definition = {
        "version": "1.0",
        "added_tokens": markers,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
        "decoder": {"type": "Fuse"},
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<stop>",
        "chat_template": "{% for m in messages %}<start>{{ m.role }}:{{ m.content }}<stop>"
        "{% endfor %}{% if add_generation_prompt %}<start>assistant:{% endif %}",
    }
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_gpt2(folder: Path) -> None:
    """All but the weights of a small model that runs as Transformers' own module."""
    write_tokenizer(folder)
    shape = {"n_layer": 1, "n_head": 2, "n_embd": 32, "n_positions": 64, "vocab_size": 130}
    config = {"model_type": "gpt2", "bos_token_id": 128, "eos_token_id": 129, **shape}
    (folder / "config.json").write_text(json.dumps(config))


def read_result(folder: Path) -> dict[str, Any]:
    result: dict[str, Any] = json.loads((folder / "result.json").read_bytes())
    return result


def last_checkpoint(folder: Path) -> Path:
    return max(folder.glob("checkpoints/step-*"))


def read_curve(folder: Path) -> list[tuple[int, float]]:
    """Each step's training loss, as TensorBoard shows it."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of every resume
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return [(event.step, event.value) for event in events.Scalars("train/loss")]
