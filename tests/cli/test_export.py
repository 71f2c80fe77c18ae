"""From Transformers, through `train`, and back."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from orthotrain import Decoder, UsageError, bind, build_model, open_checkpoint
from orthotrain.cli import main
from orthotrain.files import read_json
from tests.data.corpora import TEXT, write
from tests.data.families import SIDE_FILES, save_tokenizer, trained
from tests.huggingface.commands import SMALL, read_folder, train
from tests.huggingface.llamas import TOKENS, edit_config, save_llama, their_logits
from tests.training.runs import exit_status


def export(run, *options):
    main(["export", str(run), str(out := run.with_name(f"{run.name} exported")), *options])
    return out


def test_a_byte_token_run_with_qk_norm_loads_in_transformers(tmp_path, capsys):
    run = train(tmp_path / "run", *SMALL, "model.qk_norm=true", "optimizer.lr=0.05")
    out, checkpoint = export(run), open_checkpoint(run)
    model = build_model(checkpoint.config.model, bind(model=checkpoint.config.model)).eval()
    model.load_state_dict(checkpoint.weights())
    tokens = TOKENS[:, :16]
    torch.testing.assert_close(their_logits(out, tokens), model(tokens), atol=1e-4, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(out)(TEXT).input_ids == list(TEXT.encode())

    with pytest.raises(SystemExit, match="2"):
        export(run)
    assert "run exported already exists" in capsys.readouterr().err


def test_init_from_brings_a_llama_s_shape_weights_and_tokenizer_and_fine_tunes(tmp_path, capsys):
    llama, text = save_llama(tmp_path / "llama"), write(tmp_path / "a.txt", TEXT * 4)
    start = f"init_from={llama}", f"data.path={text}", "model.sequence_length=32"
    still = train(tmp_path / "still", *start, "optimizer.lr=0")
    tuned = train(tmp_path / "tuned", *start, "optimizer.lr=0.02", "trainer.steps=20")
    assert torch.equal(their_logits(export(still)), their_logits(llama))
    before, after = (json.loads((run / "result.json").read_text()) for run in (still, tuned))
    assert after["val_loss"] < before["val_loss"] / 2

    out = export(tuned)
    prompt = transformers.AutoTokenizer.from_pretrained(out)("Où est", return_tensors="pt")
    assert prompt.input_ids[0].tolist() == trained("gpt2").encode("Où est").ids
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    expected = trained("gpt2").decode(model.generate(**prompt, max_new_tokens=12)[0].tolist())
    capsys.readouterr()
    main(["sample", str(tuned), "--prompt=Où est", "--max-tokens=12", "--temperature=0"])
    assert capsys.readouterr().out == expected + "\n"


def test_init_from_refuses_quantised_weights(tmp_path, capsys):
    edit_config(llama := save_llama(tmp_path / "llama"), quantization_config={"bits": 4})
    with pytest.raises(SystemExit, match="2"):
        train(tmp_path / "run", f"init_from={llama}")
    assert "has a quantization_config" in capsys.readouterr().err


GENERATION = '{"bos_token_id": 5, "eos_token_id": [0, 3], "pad_token_id": 7, "max_new_tokens": 9}'


@pytest.fixture
def source(tmp_path):
    """A model with all that a real one has beside its weights."""
    settings = {"max_position_embeddings": 48, "attention_dropout": 0.25, "pad_token_id": 7}
    folder = save_llama(tmp_path / "source", dtype=torch.bfloat16, **settings)
    save_tokenizer("gpt2", folder, SIDE_FILES["templates"] | {"generation_config.json": GENERATION})
    return folder


@pytest.fixture
def text(tmp_path):
    return f"data.path={write(tmp_path / 'a.txt', TEXT * 4)}"


def test_an_export_is_the_source_with_new_weights(source, text, tmp_path):
    files, weights = read_folder(source), load_file(source / "model.safetensors")
    config = json.loads(files.pop("config.json"))
    del files["model.safetensors"]
    still = text, "model.sequence_length=16", "optimizer.lr=0"
    first = train(tmp_path / "first", f"init_from={source}", *still)
    shutil.rmtree(source)  # from here on, only the checkpoints have its files
    main(["train", f"resume={first}", "trainer.steps=3"])
    second = train(tmp_path / "second", f"init_from={first}", *still)

    out = export(second, "--dtype=source")
    exported = read_folder(out)
    assert json.loads(exported.pop("config.json")) == config | {"torch_dtype": "bfloat16"}
    assert exported == files | {"model.safetensors": exported["model.safetensors"]}
    torch.testing.assert_close(load_file(out / "model.safetensors"), weights, atol=0, rtol=0)
    assert read_json(export(first) / "config.json")["dtype"] == "float32"

    checkpoint = open_checkpoint(second).folder
    write(checkpoint / "source" / "generation_config.json", "{}")
    with pytest.raises(UsageError, match=r"source/generation_config\.json"):
        open_checkpoint(checkpoint)


def test_a_longer_context_and_another_tokenizer_s_ids_replace_the_source_s(source, text, tmp_path):
    other = f"data.tokenizer={save_tokenizer('llama2', tmp_path / 'other')}"
    run = train(tmp_path / "run", f"init_from={source}", text, other, "model.sequence_length=64")
    out = export(run)
    assert read_json(out / "config.json")["max_position_embeddings"] == 64
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    assert read_json(out / "generation_config.json") == ids | {"max_new_tokens": 9}
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template is None


def test_sample_and_the_export_stop_at_any_of_the_source_s_end_tokens(
    source, text, tmp_path, capsys
):
    prompt = torch.tensor([trained("gpt2").encode("the").ids])

    def added(folder):
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(folder, dtype=torch.float32).generate(prompt)[0, prompt.shape[1] :].tolist()

    ids = added(source)
    assert len(ids) == 9
    stop = {"eos_token_id": [0, ids[4]], "max_new_tokens": 9}
    write(source / "generation_config.json", json.dumps(stop))
    run = train(tmp_path / "run", f"init_from={source}", text, "optimizer.lr=0")
    kept = ids[: ids.index(ids[4])]
    assert added(export(run)) == [*kept, ids[4]]
    capsys.readouterr()
    main(["sample", str(run), "--prompt=the", "--temperature=0"])
    assert capsys.readouterr().out == "the" + trained("gpt2").decode(kept) + "\n"


def test_a_fine_tune_takes_its_dropout_and_length_from_the_source(source, text, tmp_path, capsys):
    def settings(name, *overrides):
        quick = "trainer.steps=1", "trainer.batch_size=1", "trainer.sample_tokens=0"
        folder = f"hydra.run.dir={tmp_path / name}"
        main(["train", "experiment=finetune", folder, text, *quick, *overrides])
        model = open_checkpoint(tmp_path / name).config.model
        return model.dropout, model.attention_p, model.sequence_length

    assert settings("a", f"init_from={source}") == (0, 0.25, 48)
    edit_config(source, max_position_embeddings=8192, attention_dropout=None)
    assert settings("b", f"init_from={source}", "model.dropout=0.1") == (0.1, 0, 512)
    assert settings("c", f"init_from={tmp_path / 'b'}") == (0.1, 0, 512)
    assert settings("a", f"resume={tmp_path / 'a'}", "trainer.steps=2") == (0, 0.25, 48)
    with pytest.raises(SystemExit, match="2"):
        settings("d")
    assert "resolving" not in (message := capsys.readouterr().err)
    assert "Set init_from" in message


class Initialised(Decoder):
    def __init__(self, config, ops):
        super().__init__(config, ops)
        self.embedding.data *= 9


class Sharpened(Decoder):
    def forward(self, tokens, targets=None, **options):
        return super().forward(tokens, targets, **options) * (2 if targets is None else 1)


def test_a_subclass_is_exported_if_it_gives_the_decoder_s_logits(tmp_path, capsys):
    same = train(tmp_path / "same", *SMALL, f"model._target_={__name__}.Initialised")
    checkpoint, tokens = open_checkpoint(same), TOKENS[:, :16]
    model = build_model(checkpoint.config.model, bind(model=checkpoint.config.model)).eval()
    model.load_state_dict(checkpoint.weights())
    torch.testing.assert_close(their_logits(export(same), tokens), model(tokens), atol=1e-4, rtol=0)

    other = train(tmp_path / "other", *SMALL, f"model._target_={__name__}.Sharpened")
    for flags in [], ["--as-decoder"]:
        with pytest.raises(SystemExit, match="2"):
            export(other, *flags)
        assert "logits differ" in capsys.readouterr().err


class Shifted(Decoder):
    def __init__(self, config, ops):
        super().__init__(config, ops)
        self.shift = torch.nn.Parameter(torch.ones(()))


@pytest.mark.parametrize(("name", "exports"), [("Initialised", True), ("Shifted", False)])
def test_a_class_that_is_gone_is_exported_on_request_unless_it_has_further_weights(
    name, exports, tmp_path, monkeypatch
):
    frozen = ["optimizer.groups=[{match:shift,frozen:true}]"] * (not exports)
    run = train(tmp_path / "run", *SMALL, f"model._target_={__name__}.{name}", *frozen)
    monkeypatch.delattr(sys.modules[__name__], name)
    assert exit_status("export", run, tmp_path / "out") == 2
    assert exit_status("export", run, tmp_path / "out", "--as-decoder") == (0 if exports else 2)
