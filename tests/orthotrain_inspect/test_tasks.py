"""All but the first test need the `tasks` extra, and run with `-m slow`."""

import json
import sys

import pytest
import yaml

from tests.training.runs import exit_status, train, write_corpus

TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "brier_score"}],
    },
    "answer": {
        "output_type": "loglikelihood",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "page",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "{{opening}}",
        "doc_to_target": "word",
        "generation_kwargs": {"until": [" "], "max_gen_toks": 6},
        "metric_list": [{"metric": "chrf"}],
    },
}


def test_tasks_need_the_extra_and_exclude_data(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    run = train(tmp_path, "trainer.steps=1")
    assert exit_status("eval", run, "--tasks", "piqa") == 2
    assert "Add the tasks extra" in capsys.readouterr().err
    for flags in (
        [],
        ["--tasks", "a", "--data", "b"],
        ["--tasks", "a", "--document-masks"],
        ["--data", "b", "--limit", "1"],
    ):
        assert exit_status("eval", run, *flags) == 2
        assert "usage:" in capsys.readouterr().err


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    for name in "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE":
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "tasks").mkdir()
    rows = [
        {
            "question": "1 times 1 makes 1.\n" * n + f"{n} times {n} makes",  # past the window too
            "answer": f" {n * n}.",
            "choices": [f"{n * n}.", f"{n + 7}", "times"],
            "page": f"{n} times {n} makes {n * n}.\n" * (n + 1),
            "opening": f"{n} times {n} m",
            "word": "akes",
        }
        for n in range(8)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, settings in TASKS.items():
        task = {"task": name, "dataset_path": "json", "test_split": "test"}
        task |= {"dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}}}
        task |= {"doc_to_text": "question", "doc_to_target": "answer"} | settings
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    return folder


def write_tokenizer(folder, corpus):
    from tokenizers import ByteLevelBPETokenizer, processors

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train([str(corpus)], 260, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


@pytest.mark.slow
@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_the_figures_are_the_harness_s_own_on_the_export(has_tokenizer, tasks, tmp_path, capsys):
    import lm_eval.tasks

    corpus, out = write_corpus(tmp_path / "corpus.txt"), tmp_path / "export"
    settings = [f"data.path={corpus}", "trainer.steps=60", "optimizer.lr=0.02"]
    names, arguments = list(TASKS), {"pretrained": str(out), "dtype": "float32"}
    if has_tokenizer:
        settings += [f"data.tokenizer={write_tokenizer(tmp_path / 'tokenizer', corpus)}"]
    else:  # bytes have no start or end, and the harness generates only with an end
        names, arguments = names[:-1], arguments | {"prefix_token_id": ord("\n")}
    run = train(tmp_path / "run", *settings, "model.attention_scale=0.5")
    assert exit_status("export", run, out) == 0
    manager = lm_eval.tasks.TaskManager(include_path=str(tasks), include_defaults=False)
    theirs = lm_eval.simple_evaluate(
        "hf", arguments, names, device="cpu", task_manager=manager, bootstrap_iters=0
    )["results"]
    capsys.readouterr()
    assert (
        exit_status("eval", run, "--tasks", ",".join(names), "--include-path", tasks, "--json") == 0
    )
    ours = json.loads(capsys.readouterr().out)["tasks"]
    for name in names:
        for metric in (f"{one['metric']},none" for one in TASKS[name]["metric_list"]):
            assert ours[name][metric] == pytest.approx(theirs[name][metric], rel=1e-4)
    assert not has_tokenizer or ours["write"]["chrf,none"] > 0


@pytest.mark.slow
def test_a_model_that_cannot_be_exported_is_scored_too(tasks, tmp_path, capsys):
    run = train(tmp_path / "run", "model.activation=relu2", "model.logit_cap=5")
    argv = "eval", run, "--tasks", "read,write", "--include-path", tasks, "--limit", "2"
    capsys.readouterr()
    assert exit_status(*argv) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:2] == ["read", "bits_per_byte"]
    assert exit_status(*argv, "--sequence-length", "4") == 2
    assert "Set --sequence-length above 6" in capsys.readouterr().err
