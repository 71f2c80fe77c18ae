"""From Transformers, through `train`, and back."""

import json

import pytest
import torch
import transformers

from orthotrain import bind, build_model
from orthotrain.cli import main
from orthotrain.runs.checkpoints import read_checkpoint
from tests.data.corpora import TEXT, write
from tests.data.families import trained
from tests.huggingface.commands import SMALL, train
from tests.huggingface.llamas import TOKENS, edit_config, save_llama, their_logits


def export(run):
    main(["export", str(run), str(out := run.with_name(f"{run.name} exported"))])
    return out


def test_a_byte_token_run_with_qk_norm_loads_in_transformers(tmp_path, capsys):
    run = train(tmp_path / "run", *SMALL, "model.qk_norm=true", "optimizer.lr=0.05")
    out, checkpoint = export(run), read_checkpoint(run)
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


def test_init_from_names_a_feature_that_we_lack(tmp_path, capsys):
    edit_config(llama := save_llama(tmp_path / "llama"), attention_bias=True)
    with pytest.raises(SystemExit, match="2"):
        train(tmp_path / "run", f"init_from={llama}")
    assert "attention_bias=True" in capsys.readouterr().err
