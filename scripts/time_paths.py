"""Times the commands and the public functions, each beside its peer or its floor, in a table.

    python scripts/time_paths.py tinyshakespeare.txt --size 1.7b --device cuda [GROUP ...]

The model is a Qwen3 with random weights. A command is timed in a new process, imports included, and
a function in this one. Files are read from the page cache. `--size 1.7b` needs 40 GB each of
memory, GPU memory and disk; on a CPU it trains only the norms, and takes no step.
"""

import argparse
import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import cached_property, partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import orthotrain

SIZES = {  # the model's config, the tokens in a sample, and the samples in a batch
    "small": ({"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4,
               "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}, 128, 4),
    "1.7b": ({"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28,
              "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128,
              "vocab_size": 151936}, 2048, 1),
}  # fmt: skip
STEPS, NEW_TOKENS = 10, 32
PROGRAM = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, device=DEVICE) for _ in range(8)))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(2):
    optimizer.zero_grad()
    model(torch.randn(8, 1024, device=DEVICE)).norm().backward()
    optimizer.step()
"""

# What a user of Transformers would write. Each peer that is a command runs these in a new process.


def their_model(folder, device, dtype=None):
    dtype = dtype or (torch.float32 if device == "cpu" else torch.bfloat16)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=device)


def their_windows(folder, file, length):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(Path(file).read_text()).input_ids
    return torch.tensor(ids).split(length)


@torch.no_grad()
def their_loss(model, windows, batch):
    stacks = [*torch.stack(windows[:-1]).split(batch), windows[-1][None]]
    return float(sum(model(x := ids.to(model.device), labels=x).loss for ids in stacks))


def their_eval(folder, device, file, length):
    their_loss(their_model(folder, device), their_windows(folder, file, length), 4096 // length)


def their_export(folder, out):
    their_model(folder, "cpu", torch.float32).save_pretrained(out)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(out)


def their_merge(folder, adapter, out):
    from peft import PeftModel

    tuned = PeftModel.from_pretrained(their_model(folder, "cpu", torch.float32), adapter)
    tuned.merge_and_unload().save_pretrained(out)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(out)


def their_sample(folder, device):
    ids = transformers.AutoTokenizer.from_pretrained(folder)("ROMEO:", return_tensors="pt")
    limits = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    their_model(folder, device).generate(**ids.to(device), **limits, do_sample=True)


def their_training(folder, device, text, held_out, length, batch, out, steps):
    """It validates before and after, and saves at the end, as `train` does."""
    train, val = (
        [{"input_ids": x, "labels": x} for x in their_windows(folder, file, length)[:-1]]
        for file in (text, held_out)
    )
    arguments = transformers.TrainingArguments(
        out, max_steps=steps, use_cpu=device == "cpu", bf16=device != "cpu",
        per_device_train_batch_size=batch, per_device_eval_batch_size=batch,
        eval_strategy="steps", eval_steps=steps, eval_on_start=True, prediction_loss_only=True,
    )  # fmt: skip
    model = their_model(folder, device, torch.float32)
    trainer = transformers.Trainer(model, arguments, train_dataset=train, eval_dataset=val)
    trainer.train(resume_from_checkpoint=steps > STEPS)


def run(*command, **environment):
    environment = os.environ | environment
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")


def command(*arguments, **environment):
    return partial(run, sys.executable, "-m", "orthotrain", *arguments, **environment)


def python(code):
    return partial(run, sys.executable, "-c", code)


def apart(function, *arguments):
    found = f"runpy.run_path({__file__!r})[{function.__name__!r}]"
    return python(f"import runpy; {found}(*{arguments})")


def read_plainly(folder, device):
    for file in Path(folder).rglob("*.safetensors"):
        for tensor in load_file(file).values():
            tensor.to(device, copy=True)


def read_rows(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def take_steps(session, count):
    for _ in range(count):
        session.step()


def write_plainly(size):
    with Path("plain").open("wb") as file:
        block = os.urandom(1 << 24)
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
        os.fsync(file.fileno())


def size_of(folder):
    return sum(x.stat().st_size for x in Path(folder).rglob("*") if x.is_file())


def save_a_call(path, device):
    """An RMSNorm of 8,192 × 1,024, saved as a failed audit would save it."""
    from orthotrain.gates.calls.recorder import Recorder
    from orthotrain.gates.calls.replay import save_for_replay

    ops = orthotrain.bind({}, device=device, dtype=torch.float32)
    recorder = Recorder(ops, orthotrain.Registry())
    x, weight = (torch.randn(x, device=device, requires_grad=True) for x in ((8192, 1024), 1024))
    recorder("rmsnorm", ops.rmsnorm, (x, weight), {}).backward(torch.randn_like(x))
    save_for_replay(recorder.records[0], ops, {}, Path(path))


class OwnKernel:
    """A third party's plugin, which preflight must gate."""

    @orthotrain.hookimpl
    def orthotrain_implementations(self):
        reference = orthotrain.BUILT_IN_OPS["swiglu"].reference
        return [orthotrain.Implementation("swiglu", "own", partial(reference))]


class Paths:
    """Each group of rows is a method. They work in the current folder."""

    GROUPS = "start", "data", "loading", "session", "adapter", "preflight", "commands"

    def __init__(self, options):
        self.options, self.device, self.text = options, options.device, options.text.read_text()
        self.shape, self.length, self.batch = SIZES[options.size]
        self.can_train = (options.size, self.device) != ("1.7b", "cpu")
        self.length = self.length if self.can_train else 64
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
        self.tokenizer.save_pretrained("tokenizer")
        Path("text.txt").write_text(self.text)
        held_out = {"cuda": 400_000, "cpu": 10_000 if self.can_train else 300}[self.device]
        Path("held-out.txt").write_text(self.text[-held_out:])
        orthotrain.Session, orthotrain.load_config()  # the imports that no function should pay for
        self.settings = [
            *("init_from=model", "data.path=text.txt", "data.val_path=held-out.txt"),
            *(f"model.sequence_length={self.length}", f"trainer.batch_size={self.batch}"),
            *(f"trainer.device={self.device}", f"trainer.steps={STEPS}", "trainer.sample_tokens=0"),
            "trainer.eval_tokens=1000000",
        ]

    def clock(self):
        if self.device == "cuda":
            torch.cuda.synchronize()
        return sum(os.times()[:4]) if self.options.cpu_time else time.perf_counter()

    def seconds(self, work):
        gc.collect()
        torch.cuda.empty_cache()
        with redirect_stdout(sys.stderr):
            start = self.clock()
            self.result = work()
            return self.clock() - start

    def row(self, name, ours, peer_name, peer):
        """Each is a function to time, or the seconds that one took. Returns what `ours` gave."""
        ours = self.seconds(ours) if callable(ours) else ours
        result, self.result = self.result, None
        peer = self.seconds(peer) if callable(peer) else peer
        self.result = None
        ratio = f"{ours / peer:.2f}" if peer else "-"
        print(f"| {name} | {ours:.2f} | {peer_name} | {peer:.2f} | {ratio} |", flush=True)
        return result

    @cached_property
    def model(self):
        shape = {"vocab_size": len(self.tokenizer), "tie_word_embeddings": True} | self.shape
        with torch.device("meta"):
            model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**shape)).bfloat16()
        noise = 0.02 * torch.randn(1 << 20, device=self.device)
        for x in model.to_empty(device=self.device).requires_grad_(False).parameters():
            for part in x.view(-1).split(len(noise)):
                part.copy_(noise[: len(part)] + (x.ndim == 1))
        model.tie_weights()
        model.save_pretrained("model")
        self.tokenizer.save_pretrained("model")
        return "model"

    def config(self, *more):
        return orthotrain.load_config(*self.settings, f"init_from={self.model}", *more)

    def start(self):
        """The commands whose time doesn't depend on a model's size."""
        bare, torch_alone = (self.seconds(python(x)) for x in ("pass", "import torch"))
        self.row("`--help`", command("--help"), "Python's start", bare)
        self.row("`new-plugin`", command("new-plugin", "mine"), "Python's start", bare)
        tiny = "train", f"trainer.device={self.device}", "trainer.steps=1", "trainer.eval_tokens=1"
        tiny += "trainer.sample_tokens=0", "hydra.run.dir=runs/0"
        command(*tiny[:-1], "hydra.run.dir=compiled")()
        floor = "`import torch`", torch_alone
        self.row("`train`, one step of `tiny`", command(*tiny), *floor)
        self.row("`train --help`", command("train", "--help"), *floor)
        self.row("`ops`", command("ops"), *floor)
        self.row("`preview`", command("preview"), *floor)
        shutil.rmtree("runs/0/checkpoints")
        for number in range(1, 1000):
            shutil.copytree("runs/0", f"runs/{number}")
        self.row("`report`, 1 run", command("report", "runs/0"), *floor)
        self.row("`report`, 1,000 runs", command("report", "runs"), *floor)
        self.row("`load_config`", orthotrain.load_config, *floor)
        gate = "gate", f"trainer.device={self.device}", "gate.op=rmsnorm", "gate.level=brief"
        self.row("`gate`, one op", command(*gate), *floor)
        save_a_call("call.safetensors", self.device)
        self.row("`replay`, one RMSNorm", command("replay", "call.safetensors"), *floor)
        subject = "subject=transformers:llama", "gate.switches=[accumulation]"
        theirs = python("from transformers import LlamaForCausalLM, Trainer")
        self.row("`gate`, a Llama's switch", command(*gate[:2], *subject), "Its imports", theirs)
        program = f"DEVICE = {self.device!r}{PROGRAM}"
        record = command("record", "a", "--", sys.executable, "-c", program)
        twice = 2 * self.seconds(python(program))
        self.row("`record`, 8M parameters", record, "The program, twice", twice)
        shutil.copytree("a", "b")
        self.row("`compare`", command("compare", "a", "b"), *floor)
        bench = "bench", f"trainer.device={self.device}", "bench.ops=rmsnorm", "bench.peers=pytorch"
        self.row("`bench`, one op", command(*bench), *floor)
        self.row("`tune` of `tiny`", command("tune", f"trainer.device={self.device}"), *floor)

    def data(self):
        """The peers are given the documents in memory, and write nothing."""
        text = self.text * self.options.repeats
        theirs = partial(transformers.AutoTokenizer.from_pretrained, "tokenizer")
        ours = partial(orthotrain.load_tokenizer, "tokenizer")
        ours = self.row("`load_tokenizer`", ours, "`AutoTokenizer`", theirs)
        pages = [text[x : x + 4000] for x in range(0, len(text), 4000)]
        lines = list(filter(None, text.splitlines()))

        def encode(texts):
            return [x.ids for x in self.tokenizer.backend_tokenizer.encode_batch_fast(texts)]

        def load(path, tokenizer=ours):
            return partial(orthotrain.load_corpus, orthotrain.DataConfig(path=path), tokenizer)

        by_page, by_line = (self.seconds(partial(encode, x)) for x in (pages, lines))
        Path("long.txt").write_text(text)
        Path("line.txt").write_text(text.replace("\n", " "))
        write_rows("pages.jsonl", ({"text": x} for x in pages))
        write_rows("lines.jsonl", ({"text": x} for x in lines))
        Path("files").mkdir()
        for number, page in enumerate(pages):
            Path(f"files/{number}.txt").write_text(f"{number}{page}")
        size, peer = f"{len(text) / 1e6:.0f} MB", "`encode_batch_fast`"
        self.row(f"Tokenizing {size} of text", load("long.txt"), peer, by_page)
        self.row("The same in one line", load("line.txt"), peer, by_page)
        self.row(f"The same in {len(pages):,} files", load("files"), peer, by_page)
        self.row(f"The same in {len(pages):,} rows of JSONL", load("pages.jsonl"), peer, by_page)
        self.row(f"The same in {len(lines):,} rows", load("lines.jsonl"), peer, by_line)
        parse = partial(read_rows, "lines.jsonl")
        self.row("Those rows as bytes", load("lines.jsonl", None), "`json.loads`", parse)
        read = partial(list, map(Path.read_bytes, Path("files").iterdir()))
        self.row("Those files from the token cache", load("files"), "Reading them", read)
        turns = [{"role": ("user", "assistant")[n % 2], "content": text[n * 250 : n * 250 + 250]}
                 for n in range(len(text) // 1000 * 4)]  # fmt: skip
        chats = [turns[n : n + 4] for n in range(0, len(turns), 4)]
        write_rows("chats.jsonl", ({"messages": x} for x in chats))
        template = partial(self.tokenizer.apply_chat_template, chats)
        self.row(f"{len(chats):,} chats", load("chats.jsonl"), "`apply_chat_template`", template)

    def loading(self):
        folder, device = self.model, self.device
        load = partial(orthotrain.load_model, folder, device=device)
        theirs = partial(their_model, folder, device)
        self.row("`load_model`", lambda: bool(load()), "`from_pretrained`", theirs)
        ours = "eval", folder, "--data=held-out.txt", f"--sequence-length={self.length}"
        theirs = apart(their_eval, folder, device, "held-out.txt", self.length)
        self.row("`eval`", command(*ours, f"--device={device}"), "Transformers", theirs)

    def session(self):
        frozen = "optimizer.groups=[{match:'*',frozen:true},{match:'*norm*',frozen:false}]"
        config = self.config(*([] if self.can_train else [frozen]))
        orthotrain.load_batches(config)  # which fills the token cache
        theirs = self.seconds(lambda: bool(their_model(self.model, self.device, torch.float32)))
        theirs += self.seconds(partial(transformers.AutoTokenizer.from_pretrained, self.model))
        if self.can_train:  # now, since both models may not fit at once
            windows = their_windows(self.model, "held-out.txt", self.length)
            loss = partial(their_loss, their_model(self.model, self.device), windows, self.batch)
            loss()
            forward = self.seconds(loss)
            del loss
        build = partial(orthotrain.Session, config)
        session = self.row("`Session`", build, "Loading the model and its tokenizer", theirs)
        if self.can_train:
            steps = partial(take_steps, session, 4)
            self.row("Its first 4 steps", steps, "The next 4", steps)
            session.validate()
            self.row("`validate`", session.validate, "Transformers' forward", forward)
            del steps
        saving = self.seconds(partial(session.save, "run"))
        del session
        write = partial(write_plainly, size := size_of("run"))
        self.row(f"`save`, {size / 1e9:.1f} GB", saving, "Writing as much", write)
        Path("plain").unlink()
        read = partial(read_plainly, "run", self.device)
        resume = partial(orthotrain.Session, orthotrain.load_config("resume=run"))
        self.row("Resuming", lambda: bool(resume()), "`load_file`", read)
        theirs = apart(their_export, "exported", "theirs")
        self.row("`export`", command("export", "run", "exported"), "Transformers", theirs)
        shutil.rmtree("exported"), shutil.rmtree("theirs")
        if self.can_train:
            ours = "sample", "run", "--prompt=ROMEO:", f"--max-tokens={NEW_TOKENS}"
            theirs = apart(their_sample, self.model, self.device)
            self.row("`sample`", command(*ours, f"--device={self.device}"), "Transformers", theirs)
        shutil.rmtree("run")

    def adapter(self):
        orthotrain.Session(self.config("adapter.rank=16")).save("run")
        command("export", "run", "adapter", "--adapter")()
        theirs = apart(their_merge, self.model, "adapter", "theirs")
        self.row("`export`, with LoRA merged", command("export", "run", "merged"), "PEFT", theirs)
        for folder in "run", "adapter", "merged", "theirs":
            shutil.rmtree(folder)

    def preflight(self):
        from orthotrain.gates.preflight import preflight

        registry, config = orthotrain.Registry({"own": OwnKernel()}), self.config()
        config.ops["swiglu"] = "own"
        session = orthotrain.Session(config, registry=registry)
        steps = partial(take_steps, session, STEPS)
        self.row(
            "Preflight of one op", partial(preflight, session), f"The first {STEPS} steps", steps
        )

    def commands(self):
        files = (
            self.model,
            self.device,
            "text.txt",
            "held-out.txt",
            self.length,
            self.batch,
            "theirs",
        )
        train = "train", *self.settings, "hydra.run.dir=run"
        empty = {
            name: str(Path(name).absolute()) for name in ("TRITON_CACHE_DIR", "ORTHOTRAIN_CACHE")
        }
        cold = self.seconds(command(*train, **empty))
        shutil.rmtree("run")
        warm = self.seconds(command(*train, **empty))
        resumed = self.seconds(
            command("train", "resume=run", f"trainer.steps={STEPS + 1}", **empty)
        )
        shutil.rmtree("run")
        theirs = self.seconds(apart(their_training, *files, STEPS))
        self.row(f"`train`, {STEPS} steps, with empty caches", cold, "`Trainer`", theirs)
        self.row("The same again", warm, "`Trainer`", theirs)
        theirs = apart(their_training, *files, STEPS + 1)
        self.row("`train resume=`, 1 step", resumed, "`Trainer`", theirs)
        shutil.rmtree("theirs")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("text", type=Path, help="about 1 MB of text")
    add("groups", nargs="*", default=Paths.GROUPS, help=f"of {', '.join(Paths.GROUPS)}")
    add("--size", choices=SIZES, default="small")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="with a chat template")
    add("--repeats", type=int, default=10, help="copies of the text that are tokenized")
    add("--cpu-time", action="store_true", help="count CPU seconds, for a machine that is busy")
    options = parser.parse_intermixed_args()
    options.text = options.text.absolute()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Work | Seconds | Peer or floor | Seconds | Ratio |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["ORTHOTRAIN_CACHE"] = str(Path("cache").absolute())
        paths = Paths(options)
        for group in options.groups:
            if paths.can_train or group not in ("preflight", "commands"):
                getattr(paths, group)()


if __name__ == "__main__":
    main()
