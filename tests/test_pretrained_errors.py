"""Bad models, names and texts end in one message, and nothing runs code or leaves the machine."""

import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from pretrained_models import TINY_SIZES, build_model, generate_text, train_tokenizer

TEXT = generate_text(np.random.default_rng(0), 100)
SIZES = TINY_SIZES | {"vocab_size": 300}
SCORE = "score model --dataset text.txt"


@pytest.fixture(autouse=True)
def model(uq):
    Path("text.txt").write_text(TEXT)
    model = build_model("LlamaForCausalLM", **SIZES)
    model.save_pretrained("model")
    train_tokenizer(TEXT, 300).save_pretrained("model")
    return model


def update_json(path, **entries):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | entries))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A loopback Hub, which answers with the error code that is the name of the organization."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            code = self.path.split("/")[3]
            self.send_response(403 if code == "GatedRepo" else 404)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("GatedRepo/model", "is gated"),
        ("RepoNotFound/model", "does not exist on the Hub"),
        ("RevisionNotFound/model@v9", "The revision"),
        ("a/b/c", "hf://ORG/NAME"),
    ],
)
def test_hub_errors(uq, hub, name, expected):
    assert expected in uq.get_error(f"score hf://{name} --dataset text.txt")


def test_offline_hub_uses_only_the_cache(uq, hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    line, commit = "score hf://org/model --dataset text.txt", "a" * 40
    assert "network connection" in uq.get_error(line)
    shutil.copytree("model", f"cache/models--org--model/snapshots/{commit}")
    Path("cache/models--org--model/refs").mkdir()
    Path("cache/models--org--model/refs/main").write_text(commit)
    assert uq.get_report(line)["metrics"] == uq.get_report(SCORE)["metrics"]


def test_local_model_opens_no_connection_and_restores_global_state(uq, monkeypatch):
    def get_state():
        return logging.getLogger("transformers").level, constants.HF_HUB_OFFLINE, dict(os.environ)

    expected, attempts = get_state(), []
    monkeypatch.setattr(socket.socket, "connect", lambda *arguments: attempts.append(arguments))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **_: attempts.append(arguments))
    update_json("model/config.json", attn_implementation="kernels-community/flash-attn2")
    uq.get_report(SCORE)
    assert attempts == []
    assert get_state() == expected


@pytest.mark.parametrize(
    "entries",
    [
        {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}},
        {
            "architectures": ["CustomForCausalLM"],
            "auto_map": {"AutoModelForCausalLM": "code.Model"},
        },
    ],
)
def test_remote_code_is_refused(uq, entries):
    Path("model/code.py").write_text("open('executed', 'w')")
    update_json("model/config.json", **entries)
    assert "remote code" in uq.get_error(SCORE)
    assert not Path("executed").exists()


def test_pickled_weights_load_but_run_no_code(uq, model):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    expected = uq.get_report(SCORE)["metrics"]
    Path("model/model.safetensors").unlink()
    assert "no weights" in uq.get_error(SCORE)
    torch.save(model.state_dict(), "model/pytorch_model.bin")
    assert uq.get_report(SCORE)["metrics"] == expected
    torch.save({"weight": Payload()}, "model/pytorch_model.bin")
    assert "Cannot load model" in uq.get_error(SCORE)
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    "entries",
    [
        {"architectures": ["LlamaModel"]},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"num_hidden_layers": 3},
        {"intermediate_size": 32},
    ],
)
def test_random_weights_are_refused(uq, entries):
    update_json("model/config.json", **entries)
    assert "initialized at random" in uq.get_error(SCORE)


def test_tokenizers_must_agree(uq, model):
    line = "divergence model other --dataset text.txt"
    model.save_pretrained("other")
    assert "share the first model's tokenizer" in uq.get_report(line)["notes"][0]
    assert "no tokenizer files" in uq.get_error("score other --dataset text.txt")
    train_tokenizer(TEXT[::-1], 300).save_pretrained("other")
    assert "different tokenizers" in uq.get_error(line)


def test_invalid_logits_name_the_model(uq, model):
    model.lm_head.weight.data[5] = torch.nan
    model.save_pretrained("model")
    assert "model gives NaN" in uq.get_error(SCORE)
    assert "model gives NaN" in uq.get_error("logits model --dataset text.txt -o logits.npz")
    assert not Path("logits.npz").exists()


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b" \n", "is empty"),
        ("a.txt", b"7", "no token to score"),
        ("a.txt", b"caf\xe9", "UTF-8"),
        ("a.csv", b"id,text\n1,ka\n2,\n", "Row 1 of column 'text'"),
        ("a.csv", b"x,y\n1,2\n", "which column"),
        (
            "a.jsonl",
            b'{"messages": [{"role": "user", "content": "ka"}]}\n',
            "no assistant token",
        ),
        ("a.jsonl", b'{"words": ["ka", "lo"]}\n' * 2, "lists of words"),
    ],
)
def test_bad_text(uq, name, content, expected):
    Path(name).write_bytes(content)
    assert expected in uq.get_error(f"score model --dataset {name}")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("score model", "needs data"),
        ("score hf://org/name", "needs data"),
        ("score model --dataset digits", "digits"),
        (f"{SCORE} --context 65", "64 positions"),
        (f"{SCORE} --skip-tokens 63", "at most 62"),
        (f"{SCORE} --dtype int8", "bfloat16"),
        (f"{SCORE} --normalize imagenet", "--normalize does not apply"),
        (f"{SCORE} --tta 2", "--tta does not apply"),
        ("logits model --dataset text.txt -o model/model.safetensors", "is an input"),
        ("divergence model modle --dataset text.txt", "modle is no directory"),
        ("divergence model missing.gguf --dataset text.txt", "missing.gguf does not exist"),
    ],
)
def test_bad_usage(uq, line, expected):
    assert expected in uq.get_error(line)


@pytest.mark.parametrize(
    "path", ["model/config.json", "model/model.safetensors", "model/tokenizer.json"]
)
def test_truncated_files(uq, path):
    os.truncate(path, os.path.getsize(path) // 2)
    assert "Cannot load model" in uq.get_error(SCORE)


def test_missing_extra(uq, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "uqcli[transformers]" in uq.get_error(SCORE)


def test_process_prints_nothing_but_the_report(uq):
    # Transformers warns about a text that is longer than this.
    update_json("model/tokenizer_config.json", model_max_length=8)
    command = [sys.executable, "-m", "uqcli", *SCORE.split(), "--json"]
    result = subprocess.run(command, capture_output=True, check=True)
    assert result.stderr == b""
    assert json.loads(result.stdout)["input"]["context"] == 64
