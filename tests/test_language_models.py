"""Causal language models on text, against plain Transformers loops in float64."""

import json
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from executors import requires_cuda
from pretrained_models import (
    CHAT_TEMPLATE,
    TINY_SIZES,
    build_model,
    generate_text,
    round_weights,
    train_tokenizer,
    write_gguf,
)
from safetensors.numpy import load_file

import uqcli
from uqcli.inference.token_source import TokenSource
from uqcli.pretrained import sequences
from uqcli.pretrained.model import PretrainedModel
from uqcli.pretrained.splitting import split_network
from uqcli.pretrained.tiling import TiledOperations

VOCABULARY_SIZE, CONTEXT = 320, 64
TEXT = generate_text(np.random.default_rng(0), 250)
SIZES = TINY_SIZES | {"vocab_size": VOCABULARY_SIZE, "num_key_value_heads": 1}
PAIR = "divergence reference int4 --dataset text.txt --device cpu"


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer(TEXT, VOCABULARY_SIZE)


@pytest.fixture
def save_model(uq, tokenizer):
    def save_model(name, model, **options):
        model.save_pretrained(name, **options)
        tokenizer.save_pretrained(name)
        return model

    return save_model


@pytest.fixture
def models(save_model):
    """A Llama and two rounded copies, saved under their keys, and `text.txt`."""
    Path("text.txt").write_text(TEXT)
    reference = save_model("reference", build_llama(), max_shard_size="50KB")
    copies = {f"int{n}": round_weights(build_llama(), n) for n in (4, 6)}
    return {"reference": reference} | {name: save_model(name, m) for name, m in copies.items()}


@pytest.fixture
def windows(tokenizer):
    return torch.tensor(tokenizer(TEXT).input_ids).split(CONTEXT)


def build_llama(**settings):
    return build_model("LlamaForCausalLM", **SIZES | settings)


@torch.no_grad()
def compute_log_probabilities(model, token_sequences, skip_count=0, class_count=None):
    logits = [model(ids[None]).logits[0, skip_count:-1, :class_count] for ids in token_sequences]
    return torch.cat(logits).double().log_softmax(-1).numpy()


def compute_kl(p, q):
    return (np.exp(p) * (p - q)).sum(-1)


def get_label_values(log_probabilities, token_sequences, skip_count=0):
    labels = torch.cat([ids[skip_count + 1 :] for ids in token_sequences]).numpy()
    return log_probabilities[np.arange(len(labels)), labels]


def write_json_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize("skip_count", [0, 32])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
def test_divergence_report_equals_a_plain_loop(uq, models, windows, skip_count, device):
    report = uq.get_report(f"{PAIR} --skip-tokens {skip_count} --device {device} -o rows.npz")
    p, q = (
        compute_log_probabilities(models[n], windows, skip_count) for n in ("reference", "int4")
    )
    kl, is_flipped = compute_kl(p, q), p.argmax(-1) != q.argmax(-1)
    p_label, q_label = (get_label_values(values, windows, skip_count) for values in (p, q))
    delta, metrics = np.exp(q_label) - np.exp(p_label), report["metrics"]

    assert 1 < len(windows[-1]) < CONTEXT
    assert report["input"]["rows"] == len(kl)
    np.testing.assert_allclose(np.load("rows.npz")["divergence"], kl, rtol=1e-3)
    assert metrics["divergence"]["p999"] == pytest.approx(np.percentile(kl, 99.9), rel=1e-4)
    assert metrics["flip_rate"] == is_flipped.mean()
    reference, candidate = np.exp(-p_label.mean()), np.exp(-q_label.mean())
    expected = {"reference": reference, "candidate": candidate, "ratio": candidate / reference}
    assert metrics["perplexity"] == pytest.approx(expected, rel=1e-5)
    expected = {"mean": delta.mean(), "rms": np.sqrt(np.mean(delta**2))}
    assert metrics["delta_probability"] == pytest.approx(expected, rel=1e-3)
    in_bin = np.exp(p.max(-1)) < 0.25
    expected = [in_bin.sum(), kl[in_bin].mean(), is_flipped[in_bin].mean()]
    assert list(metrics["by_confidence"]["0-25"].values()) == pytest.approx(expected, rel=1e-4)
    assert sum(entry["rows"] for entry in metrics["by_confidence"].values()) == len(kl)
    assert metrics["size_bytes"]["candidate"] == os.path.getsize("int4/model.safetensors")


def test_standard_error_is_clustered_by_window(uq, models):
    metrics = uq.get_report(f"{PAIR} --limit 5 -o rows.npz")["metrics"]
    window_means = np.load("rows.npz")["divergence"].reshape(5, CONTEXT - 1).mean(1, dtype=float)
    expected = window_means.std(ddof=1) / np.sqrt(5)
    assert metrics["divergence"]["standard_error"] == pytest.approx(expected)
    assert "divergence.standard_error" in uq.get_report(f"{PAIR} --limit 1")["undefined"]


def test_near_identical_models_have_exact_divergences(uq, models, save_model):
    model = build_llama()
    model.model.norm.weight.data[0] += 2**-12
    save_model("near", model)
    for name in ("reference", "near"):
        uq.get_report(f"logits {name} --dataset text.txt --limit 1 -o {name}.npy --device cpu")
    p, q = (torch.from_numpy(np.load(f"{name}.npy")[0]).double() for name in ("reference", "near"))
    expected = compute_kl(p.log_softmax(-1).numpy(), q.log_softmax(-1).numpy())
    rows = uq.get_rows("divergence reference near --dataset text.txt --limit 1 --device cpu")
    assert expected.mean() < 1e-7
    np.testing.assert_allclose(rows["divergence"], expected, rtol=1e-4, atol=1e-15)


def test_top_tokens_show_their_context(uq, models, windows, tokenizer):
    report = uq.get_report(f"{PAIR} --top 20 -o rows.npz")
    for entry in report["top"]:
        window, position = entry["index"]
        assert entry["token"] == tokenizer.decode(windows[window][position + 1])
        assert entry["context"] == tokenizer.decode(windows[window][: position + 1][-32:])
        assert entry["predicted_token"] == tokenizer.decode(entry["prediction"])
        assert entry["predicted_token_b"] == tokenizer.decode(entry["prediction_b"])
    expected = [tokenizer.decode(token) for window in windows for token in window[1:]]
    assert np.load("rows.npz")["token"].tolist() == expected


def test_text_stays_text_in_the_terminal_and_markdown(uq, models):
    Path("text.txt").write_text("\x1b[31m|`[bold]@a\n" * 3)
    assert "\x1b" not in uq(f"{PAIR} --top 50").stdout
    table = uq(f"{PAIR} --top 50 --format markdown").stdout.partition("Most divergent tokens")[2]
    assert {line.replace("\\|", "").count("|") for line in table.split("\n")[2:-1]} == {6}


def test_several_candidates_equal_separate_runs(uq, models):
    line = "divergence reference int4 int6 --dataset text.txt --device cpu"
    report = uq.get_report(f"{line} -o all.npz --plot figure.png")
    for index, name in enumerate(("int4", "int6")):
        single = uq.get_report(
            f"divergence reference {name} --dataset text.txt --device cpu -o one.npz"
        )
        assert report["metrics"]["candidates"][str(index)] == single["metrics"]
        np.testing.assert_array_equal(
            np.load("all.npz")[f"divergence_{index}"], np.load("one.npz")["divergence"]
        )
    assert report["input"]["files"] == ["reference", "int4", "int6"]
    assert Path("figure.png").stat().st_size > 10_000
    assert "1 int6" in uq(line).stdout


def test_each_model_is_loaded_once_and_alone(uq, models, monkeypatch):
    load_network, layers, live_counts = PretrainedModel.load_network, [], []

    def record_load(model):
        live_counts.append(sum(layer() is not None for layer in layers))
        network = load_network(model)
        layers.append(weakref.ref(network.model.layers[0]))
        return network

    monkeypatch.setattr(PretrainedModel, "load_network", record_load)
    uq.get_report("divergence reference int4 int6 --dataset text.txt")
    assert live_counts == [0, 0, 0]


def test_no_logits_are_computed_for_skipped_positions(uq, models):
    row_counts = []

    def record_rows(layer, _, output):
        if isinstance(layer, torch.nn.Linear) and layer.out_features == VOCABULARY_SIZE:
            row_counts.append(output.shape[:-1].numel())

    with torch.nn.modules.module.register_module_forward_hook(record_rows):
        uq.get_report("evaluate reference --dataset text.txt --skip-tokens 56 --limit 5")
    # The first two calls check the head on 16 tokens.
    assert row_counts == [16, 16, 5 * 7]


@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        ("Gemma2ForCausalLM", {"final_logit_softcapping": 2.0, "head_dim": 16}),
        ("CohereForCausalLM", {"logit_scale": 0.25}),
        ("GraniteForCausalLM", {"logits_scaling": 4.0}),
        ("GPT2LMHeadModel", {}),
        ("OPTForCausalLM", {"ffn_dim": 64, "word_embed_proj_dim": 16}),
        ("MixtralForCausalLM", {"num_local_experts": 2}),
        ("MambaForCausalLM", {"state_size": 4}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_architectures_give_their_own_logits(uq, save_model, windows, class_name, settings, dtype):
    Path("text.txt").write_text(TEXT)
    save_model("model", build_model(class_name, **SIZES | settings).to(dtype))
    model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    rows = uq.get_rows(
        f"evaluate model --dataset text.txt --limit 2 --context {CONTEXT} --device cpu"
    )
    expected = -get_label_values(compute_log_probabilities(model, windows[:2]), windows[:2])
    np.testing.assert_allclose(rows["nll"], expected, rtol=1e-4, atol=1e-5)
    assert split_network(model, windows[0][None], is_causal=True).output_name != "logits"


def test_network_that_cannot_be_split_runs_whole(uq, models, monkeypatch):
    expected, forward = uq.get_rows(PAIR)["divergence"], transformers.LlamaForCausalLM.forward

    def require_token_ids(self, input_ids, attention_mask=None):
        return forward(self, input_ids, attention_mask)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", require_token_ids)
    np.testing.assert_allclose(uq.get_rows(PAIR)["divergence"], expected, rtol=1e-3)


def test_tiled_operations_equal_torch():
    torch.manual_seed(0)
    query, (key, value) = torch.randn(2, 4, 150, 8), torch.randn(2, 2, 2, 150, 8)
    weight, functional = torch.randn(17_000, 8), torch.nn.functional

    def run_operations():
        options = {"is_causal": True, "enable_gqa": True, "scale": 0.5}
        attended = functional.scaled_dot_product_attention(query, key, value, **options)
        return attended, functional.linear(query[0], weight)

    expected = run_operations()
    with TiledOperations():
        torch.testing.assert_close(run_operations(), expected)


@pytest.mark.parametrize("template", [None, "<|start|> $A <|end|>"])
def test_stream_is_tokenized_as_one_text(monkeypatch, template):
    monkeypatch.setattr(sequences, "_PIECE_LENGTH", 101)
    monkeypatch.setattr(sequences, "_MARGIN_LENGTH", 20)
    tokenizer = train_tokenizer(TEXT, VOCABULARY_SIZE, template)
    actual = [
        window.token_ids.tolist() for window in sequences.tokenize_stream(tokenizer, TEXT, 50)
    ]
    expected = torch.tensor(tokenizer(TEXT).input_ids).split(50)
    assert actual == [window.tolist() for window in expected if len(window) > 1]


def test_same_model_in_two_dtypes(uq, models, windows):
    line = "divergence reference reference --dataset text.txt --limit 1 --device cpu"
    report = uq.get_report(f"{line} --dtype float32 --dtype bfloat16")
    half = transformers.AutoModelForCausalLM.from_pretrained("reference", dtype=torch.bfloat16)
    p, q = (compute_log_probabilities(model, windows[:1]) for model in (models["reference"], half))
    assert report["metrics"]["divergence"]["mean"] == pytest.approx(
        compute_kl(p, q).mean(), rel=0.02
    )
    assert report["input"]["compute_dtypes"] == ["float32", "bfloat16"]
    assert "given twice" in uq.get_error(line)


@requires_cuda
def test_gpu_computes_in_the_stored_dtype(uq, models, save_model):
    save_model("half", build_llama().to(torch.bfloat16))
    report = uq.get_report("divergence reference half int4 --dataset text.txt --device cuda")
    assert report["input"]["compute_dtypes"] == ["float32", "bfloat16", "float32"]
    means = [item["divergence"]["mean"] for item in report["metrics"]["candidates"].values()]
    assert 0 < 10 * means[0] < means[1]


def test_gguf_files_equal_their_dequantized_weights(uq, models, tokenizer, windows):
    pytest.importorskip("gguf")
    write_gguf("f32.gguf", models["reference"], tokenizer, "F32")
    write_gguf("q4.gguf", models["reference"], tokenizer, "Q4_0")
    quantized = transformers.AutoModelForCausalLM.from_pretrained(".", gguf_file="q4.gguf")
    result = uq("divergence f32.gguf reference q4.gguf --dataset text.txt --json --device cpu")
    same, rounded = json.loads(result.stdout)["metrics"]["candidates"].values()
    p, q = (compute_log_probabilities(model, windows) for model in (models["reference"], quantized))
    assert same["divergence"]["max"] < 1e-9
    assert rounded["divergence"]["mean"] == pytest.approx(compute_kl(p, q).mean(), rel=1e-4)
    assert result.stderr == ""


def test_padded_vocabulary_is_cut(uq, models, save_model, windows):
    models["int4"].resize_token_embeddings(VOCABULARY_SIZE + 64, mean_resizing=False)
    expected = uq.get_report(PAIR)["metrics"]["divergence"]
    save_model("int4", models["int4"])
    report = uq.get_report(PAIR)
    assert report["metrics"]["divergence"] == pytest.approx(expected, rel=1e-4)
    assert "padding" in report["notes"][0]


def test_table_of_texts_is_truncated_and_independent_of_batches(uq, models, tokenizer):
    texts = [*TEXT.split("\n")[:12], TEXT, "7"]
    write_json_lines("texts.jsonl", ({"id": f"t{i}", "body": text} for i, text in enumerate(texts)))
    encoded = [torch.tensor(tokenizer(text).input_ids) for text in texts]
    cut = [ids[:CONTEXT] for ids in encoded]
    expected = -get_label_values(compute_log_probabilities(models["reference"], cut), cut)
    for options in ("", "--batch-size 1"):
        report = uq.get_report(f"evaluate reference --dataset texts.jsonl -o rows.npz {options}")
        np.testing.assert_allclose(np.load("rows.npz")["nll"], expected, rtol=1e-4)
    assert report["metrics"]["perplexity"] == pytest.approx(np.exp(expected.mean()), rel=1e-5)
    assert report["input"]["truncated_texts"] == sum(len(ids) > CONTEXT for ids in encoded) > 0
    (top,) = uq.get_report("score reference --dataset texts.jsonl --reduce mean --top 1")["top"]
    assert top["text"] == tokenizer.decode(cut[int(top["id"][1:])])


@pytest.mark.parametrize(
    "template",
    [
        CHAT_TEMPLATE,
        # The last turn differs from the same turn in a longer conversation.
        CHAT_TEMPLATE.replace("{{ m.content }}", "{{ '<think>' if loop.last }}{{ m.content }}"),
        CHAT_TEMPLATE.replace(
            "{{ m.content }}<|end|>",
            "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>"
            "{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}",
        ),
    ],
    ids=["plain", "last turn", "generation blocks"],
)
def test_only_assistant_tokens_are_scored(uq, models, template):
    Path("reference/chat_template.jinja").write_text(template)
    turns = [["ka lo", "mi ren", "mi ren", "ka"], ["tus"], ["on", "sta"]]
    chats = (
        [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(t)]
        for t in turns
    )
    write_json_lines("chat.jsonl", ({"messages": chat, "source": "a"} for chat in chats))
    rows = uq.get_rows("divergence reference int4 --dataset chat.jsonl")
    assert "".join(rows["token"]) == "mi ren<|end|>ka<|end|>sta<|end|>"


def test_saved_logits_give_the_same_evaluation(uq, models, windows):
    options = "--dataset text.txt --skip-tokens 4"
    uq.get_report(f"logits reference int4 {options} -o logits.safetensors")
    labels = load_file("logits.safetensors")["labels"]
    assert labels[labels != -100].tolist() == [
        token for ids in windows for token in ids[5:].tolist()
    ]
    for command, name in (("evaluate", "nll"), ("bi", "bi")):
        saved = uq.get_report(f"{command} logits.safetensors")["metrics"]
        direct = uq.get_report(f"{command} reference int4 {options}")["metrics"]
        assert saved[name] == pytest.approx(direct[name], rel=1e-4)


def test_other_commands_run_on_language_models(uq, models, save_model):
    data = "--dataset text.txt --limit 3"
    fitted = uq.get_report(f"calibrate reference {data} --keep 0.8 -o fit.json")
    report = uq.get_report(f"score reference {data} --calibration fit.json")
    assert fitted["input"]["rows"] == 3 * (CONTEXT - 1)
    assert report["metrics"]["rejected_rate"] == pytest.approx(0.2, abs=0.01)
    assert "other weights" in uq.get_error(f"score int4 {data} --calibration fit.json")
    assert uq.get_report(f"region reference int4 int6 {data}")["input"]["members"] == 3
    Path("other.txt").write_text("zzz qqq " * 20)
    assert uq.get_report(f"evaluate reference {data} --ood other.txt")["input"]["ood"]["rows"] > 100
    assert "no evidence" in uq.get_error(f"edl-predict reference {data}")
    assert "no dropout" in uq.get_error(f"bi reference {data} --mc-dropout 2")
    save_model("gpt2", build_model("GPT2LMHeadModel", **SIZES))
    first, second = (uq.get_rows(f"bi gpt2 {data} --mc-dropout 3")["bi"] for _ in range(2))
    assert first.min() > 0
    np.testing.assert_array_equal(first, second)


def test_python_function_and_baselines(uq, models):
    options = {"dataset": TEXT.split("\n")[:-1], "context": 32}
    report = uqcli.score_divergence("reference", "int4", Path("int6"), **options)
    gate = {"baseline": report, "fail_if": "candidates.*.perplexity.ratio>baseline"}
    assert uqcli.score_divergence("reference", ["int4", "int6"], **options, **gate).passed
    with pytest.raises(uqcli.InputError, match="context 32, but this run has 16"):
        uqcli.score_divergence("reference", "int4", "int6", **options | {"context": 16}, **gate)


def test_real_model_perplexity_equals_its_own_loss(uq):
    name = "distilbert/distilgpt2"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    Path("text.txt").write_text("The quick brown fox jumps over the lazy dog. It does so daily.")
    token_ids = transformers.AutoTokenizer.from_pretrained(name)(
        Path("text.txt").read_text(), return_tensors="pt"
    ).input_ids
    line = f"divergence hf://{name} hf://{name}@main --dataset text.txt --device cpu"
    metrics = uq.get_report(f"{line} --dtype float32 --dtype bfloat16")["metrics"]
    expected = model(token_ids, labels=token_ids).loss.exp().item()
    assert metrics["perplexity"]["reference"] == pytest.approx(expected, rel=1e-4)
    assert 0 < metrics["divergence"]["mean"] < 0.1


def test_bfloat16_logits_on_a_device_are_materialized_as_numbers(models, monkeypatch):
    def compute_metrics():
        options = {"dataset": "text.txt", "dtype": "bfloat16", "device": "cpu"}
        return uqcli.calibrate(["reference", "int4"], **options).report.metrics

    def wrap_as_on_cuda(source, logits):
        with monkeypatch.context() as context:
            context.setattr(torch.Tensor, "is_cuda", True)
            return wrap_logits(source, logits)

    expected, wrap_logits = compute_metrics(), TokenSource._wrap_logits
    monkeypatch.setattr(TokenSource, "_wrap_logits", wrap_as_on_cuda)
    assert compute_metrics() == pytest.approx(expected)
