"""Hub names, against a small imitation of the hub on this machine."""

import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

from orthotrain import UsageError, load_model, load_tokenizer
from tests.huggingface.llamas import TOKENS, edit_config, save_llama
from tests.training.runs import exit_status, write_corpus


@pytest.fixture(scope="module")
def revisions(tmp_path_factory):
    main, old = (save_llama(tmp_path_factory.mktemp(name)) for name in ("main", "old"))
    edit_config(old, rms_norm_eps=0.5)
    for folder, end in (main, "a"), (old, "b"):
        (folder / "tokenizer_config.json").write_text(f'{{"eos_token": "{end}"}}')
    return {"main": main, "old": old}


@pytest.fixture
def hub(revisions, tmp_path, monkeypatch):
    commits = {hashlib.sha1(name.encode()).hexdigest(): name for name in revisions}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            repository, _, rest = self.path[1:].partition("/resolve/")
            revision, _, name = rest.partition("/")
            revision, body = commits.get(revision, revision), b""
            headers = {"X-Repo-Commit": hashlib.sha1(revision.encode()).hexdigest()}
            if self.path.startswith("/api/"):
                status, headers["X-Error-Code"] = 404, "EntryNotFound"
            elif repository != "org/llama":
                code = "GatedRepo" if repository == "org/gated" else "RepoNotFound"
                status, headers["X-Error-Code"] = 401, code
            elif revision not in revisions:
                status, headers["X-Error-Code"] = 404, "RevisionNotFound"
            elif not (file := revisions[revision] / name).is_file():
                status, headers["X-Error-Code"] = 404, "EntryNotFound"
            else:
                status, body = 200, file.read_bytes()
                headers["ETag"] = hashlib.sha1(body).hexdigest()
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_): ...

    def connect(address, *args, _connect=socket.create_connection, **kwargs):
        if address != server.server_address:
            pytest.fail(f"The client left the imitation, for {address}")
        return _connect(address, *args, **kwargs)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # has an address
        monkeypatch.setattr(socket, "create_connection", connect)
        try:
            yield tmp_path / "hub"
        finally:
            server.shutdown()


def test_a_revision_is_used(hub, revisions):
    logits = {}
    for name, revision in ("org/llama", "main"), ("org/llama@old", "old"):
        logits[revision] = load_model(name)(TOKENS)
        assert torch.equal(logits[revision], load_model(revisions[revision])(TOKENS))
        assert load_tokenizer(name).end == load_tokenizer(revisions[revision]).end
    assert not torch.equal(logits["main"], logits["old"])
    assert load_tokenizer("org/llama").end != load_tokenizer("org/llama@old").end


@pytest.mark.parametrize(
    ("name", "cause"),
    [("org/gated", "gated"), ("org/lama", "spelling"), ("org/llama@new", "no revision new")],
)
def test_each_way_to_miss_a_model_is_named(name, cause, hub):
    with pytest.raises(UsageError, match=cause):
        load_model(name)


@pytest.mark.parametrize("lost", ["model.safetensors", "tokenizer.json", "tokenizer_config.json"])
def test_a_half_cached_model_is_named(lost, hub, tmp_path, monkeypatch, capsys):
    line = "eval", "org/llama", "--data", write_corpus(tmp_path / "a.txt", lines=3)
    assert exit_status(*line) == 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert exit_status(*line) == 0
    next(hub.glob(f"*/snapshots/*/{lost}")).unlink()
    assert exit_status(*line) == 2
    assert "only partly cached" in capsys.readouterr().err
    with pytest.raises(UsageError, match="not in the cache"):
        load_model("org/other")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("depth", [101, 100_000])
def test_deep_nesting_is_refused(name, depth, tmp_path, capsys):
    llama, text = save_llama(tmp_path / "llama"), write_corpus(tmp_path / "a.txt")
    (llama / name).write_text('{"a": ' + "[" * depth + "]" * depth + "}")
    run = f"hydra.run.dir={tmp_path / 'run'}"
    assert exit_status("train", f"init_from={llama}", f"data.path={text}", run) == 2
    assert f"{name} is nested more than 100 levels" in capsys.readouterr().err
