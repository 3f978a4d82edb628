"""Transformers classifiers of texts, tokens and images, against one forward pass per input."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from executors import requires_cuda
from PIL import Image
from pretrained_models import TINY_SIZES, build_model, generate_text, train_tokenizer

import uqcli

TEXT = generate_text(np.random.default_rng(1), 400)
TEXTS = [*TEXT.split("\n")[:20], TEXT[:600].replace("\n", " ")]
SIZES = TINY_SIZES | {"vocab_size": 300}
NAMES = ["Bad", "Good", "Neutral"]
parametrize_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=requires_cuda)]
)


@pytest.fixture(scope="module")
def tokenizer():
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return train_tokenizer(TEXT, 300, "<|start|> $A <|end|>", model_input_names=names)


@pytest.fixture
def save_classifier(uq, tokenizer):
    def save_classifier(name, class_name="BertForSequenceClassification", **settings):
        model = build_model(class_name, **SIZES | {"id2label": dict(enumerate(NAMES))} | settings)
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)
        return model

    return save_classifier


@pytest.fixture
def table(uq):
    labels = [NAMES[index % 3].upper() for index in range(len(TEXTS))]
    table = pd.DataFrame(
        {"id": [f"r{i}" for i in range(len(TEXTS))], "review": TEXTS, "label": labels}
    )
    table.to_csv("reviews.csv", index=False)
    return table


@torch.no_grad()
def compute_logits(model, tokenizer, *columns):
    options = {"truncation": True, "max_length": 64, "return_tensors": "pt"}
    return torch.cat(
        [model(**tokenizer(*row, **options)).logits for row in zip(*columns, strict=True)]
    )


@parametrize_device
@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        ("BertForSequenceClassification", {}),
        ("GPT2ForSequenceClassification", {}),
        ("LlamaForSequenceClassification", {"pad_token_id": None}),
        ("ModernBertForSequenceClassification", {"classifier_pooling": "mean"}),
    ],
)
def test_text_classifier_equals_single_passes(
    uq, save_classifier, tokenizer, table, class_name, settings, device
):
    model = save_classifier("model", class_name, **settings)
    report = uq.get_report(f"evaluate model --dataset reviews.csv -o rows.npz --device {device}")
    logits, labels = compute_logits(model, tokenizer, TEXTS), torch.arange(len(TEXTS)) % 3
    expected = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    np.testing.assert_allclose(np.load("rows.npz")["nll"], expected, rtol=1e-3, atol=1e-5)
    assert report["input"]["class_names"] == NAMES
    assert (
        report["input"]["truncated_texts"]
        == sum(len(ids) > 64 for ids in tokenizer(TEXTS).input_ids)
        > 0
    )
    for entry in report["top"]:
        assert (entry["text"], entry["id"]) == (TEXTS[entry["row"]], f"r{entry['row']}")


def test_pairs_are_saved_with_their_labels(uq, save_classifier, tokenizer, table):
    model = save_classifier("model")
    table.assign(title=TEXTS[::-1]).to_parquet("pairs.parquet")
    assert "review, title" in uq.get_error("score model --dataset pairs.parquet")
    uq.get_report("logits model --dataset pairs.parquet --columns title,review -o logits.npz")
    saved = np.load("logits.npz")
    np.testing.assert_allclose(
        saved["logits"], compute_logits(model, tokenizer, TEXTS[::-1], TEXTS), atol=1e-4
    )
    assert saved["labels"].tolist() == [index % 3 for index in range(len(TEXTS))]


def test_every_form_of_texts_gives_the_same_rows(uq, save_classifier, table):
    save_classifier("model")
    Path("lines.txt").write_text("\n\n".join(TEXTS))
    expected = uqcli.score("model", dataset="reviews.csv").rows["entropy"]
    for dataset in (TEXTS, table, "lines.txt"):
        np.testing.assert_array_equal(
            uqcli.score("model", dataset=dataset).rows["entropy"], expected
        )
    labeled = uqcli.evaluate("model", table["label"].str.lower().tolist(), dataset=TEXTS)
    assert labeled.metrics == uqcli.evaluate("model", dataset=table).metrics


def test_unknown_labels_are_named(uq, save_classifier, table):
    save_classifier("model")
    table.replace("GOOD", "great").to_csv("reviews.csv", index=False)
    assert "great" in uq.get_error("evaluate model --dataset reviews.csv")


def test_other_commands_run_on_text_classifiers(uq, save_classifier, tokenizer, table):
    models = [save_classifier(f"m{seed}", seed=seed) for seed in range(3)]
    logits = torch.stack([compute_logits(model, tokenizer, TEXTS) for model in models])
    rows = uq.get_rows("bi m0 m1 m2 --dataset reviews.csv")
    np.testing.assert_allclose(rows["bi"], uqcli.bregman_information(logits), rtol=1e-3)
    rows = uq.get_rows("divergence m0 m1 m2 --dataset reviews.csv")
    np.testing.assert_allclose(
        rows["divergence_1"], uqcli.bregman_divergence(*logits[::2]), rtol=1e-3
    )
    assert uq.get_rows("bi m0 --dataset reviews.csv --mc-dropout 4")["bi"].min() > 0
    uq.get_report("calibrate m0 --dataset reviews.csv -o fit.json")
    report = uq.get_report(
        "evaluate m0 --dataset reviews.csv --calibration fit.json --ood reviews.csv"
    )
    assert report["metrics"]["scores"]["entropy"]["ood_auroc"] == 0.5
    assert report["metrics"]["coverage"] >= 0.9


def test_multilabel_config_scores_each_output(uq, save_classifier, tokenizer):
    model = save_classifier("model", problem_type="multi_label_classification")
    p = compute_logits(model, tokenizer, TEXTS).sigmoid()
    actual = uqcli.score("model", dataset=TEXTS).rows["confidence"]
    np.testing.assert_allclose(actual, torch.maximum(p, 1 - p).prod(1), rtol=1e-4)


@parametrize_device
def test_token_classifier_scores_the_first_token_of_each_word(
    uq, save_classifier, tokenizer, device
):
    model = save_classifier("model", "BertForTokenClassification")
    sentences = [text.split()[:6] for text in TEXTS]
    records = [
        {"tokens": words, "ner_tags": [NAMES[len(w) % 3].lower() for w in words]}
        for words in sentences
    ]
    Path("words.jsonl").write_text("\n".join(map(json.dumps, records)))
    expected = []
    for words in sentences:
        encoding = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        nll = -model(**encoding).logits[0].log_softmax(-1).detach()
        expected += [nll[encoding.word_to_tokens(i).start, len(w) % 3] for i, w in enumerate(words)]
    rows = uq.get_rows(f"evaluate model --dataset words.jsonl --device {device}")
    np.testing.assert_allclose(rows["nll"], expected, rtol=1e-3, atol=1e-5)
    uq.get_report("logits model --dataset words.jsonl -o z.safetensors")
    assert uq.get_report("evaluate z.safetensors")["metrics"]["nll"] == pytest.approx(
        np.mean(expected), rel=1e-4
    )


def test_token_classifier_scores_all_tokens_of_plain_text(uq, save_classifier, tokenizer):
    save_classifier("model", "BertForTokenClassification")
    report = uqcli.score("model", dataset=["ka lo mi", "ren"])
    assert "".join(report.rows["token"]) == "ka lo miren"
    assert set(report.rows["class"]) <= {*NAMES}
    assert "context" in repr(report)


@parametrize_device
def test_image_classifiers_use_their_own_processors(uq, rng, device):
    sizes = {"vit": 16, "other": 24}
    images = [
        Image.fromarray(rng.integers(256, size=(20 + i, 30, 3), dtype=np.uint8)) for i in range(6)
    ]
    for index, image in enumerate(images):
        Path(directory := f"photos/{NAMES[index // 2].lower()}").mkdir(parents=True, exist_ok=True)
        image.save(f"{directory}/{index}.png")
    logits = []
    for name, size in sizes.items():
        settings = {"image_size": size, "patch_size": 8, "id2label": dict(enumerate(NAMES))}
        model = build_model("ViTForImageClassification", **TINY_SIZES | settings)
        processor = transformers.ViTImageProcessorPil(size={"height": size, "width": size})
        model.save_pretrained(name)
        processor.save_pretrained(name)
        logits.append(model(**processor(images, return_tensors="pt")).logits.detach())
    rows = uq.get_rows(f"divergence vit other --dataset photos --device {device}")
    np.testing.assert_allclose(rows["divergence"], uqcli.bregman_divergence(*logits), rtol=1e-3)
    expected = torch.nn.functional.cross_entropy(logits[0], torch.arange(6) // 2).item()
    assert uq.get_report("evaluate vit --dataset photos")["metrics"]["nll"] == pytest.approx(
        expected, rel=1e-4
    )
    views = [uq.get_rows(f"bi vit --dataset photos --tta 3 --batch-size {n}")["bi"] for n in (1, 4)]
    np.testing.assert_allclose(*views, rtol=1e-2)
    pixels = np.asarray(images[0])[None]
    assert uqcli.score("vit", dataset=pixels).rows["energy"] == pytest.approx(
        -logits[0][0].logsumexp(0).item(), rel=1e-4
    )
    with pytest.raises(uqcli.InputError, match="uint8"):
        uqcli.score("vit", dataset=pixels / 255)
