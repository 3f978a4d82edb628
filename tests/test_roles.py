"""The roles of columns and tensors: a file is read as its names state, or it is rejected."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import log_softmax, softmax

from uqcli.config.read import ReadConfig
from uqcli.errors import InputError
from uqcli.sources.labels import list_class_names, map_to_class_indices, validate_labels
from uqcli.sources.saved import open_saved_outputs
from uqcli.sources.stored_outputs import StoredOutputs
from uqcli.sources.top_class import TopClassPredictions

pytestmark = pytest.mark.usefixtures("uq")

NAMES = np.array(["cat", "dog", "fox", "owl"])
_RNG = np.random.default_rng(0)
Z = 2 * _RNG.normal(size=(80, 4))
Y = (Z + _RNG.gumbel(size=Z.shape)).argmax(axis=1)
P, PREDICTIONS, RANKS = softmax(Z, axis=1), Z.argmax(axis=1), np.argsort(-Z, axis=1)
RANKED_P = np.take_along_axis(P, RANKS, axis=1)
BINARY_P = softmax(Z[:, :2], axis=1)
BINARY_Y = (_RNG.random(80) < BINARY_P[:, 1]).astype(int)
HAM_SPAM = np.array(["ham", "spam"])


def save_entries(name, entries):
    """Save `entries` as the tensors or columns of the file `name`."""
    if name.endswith(".npz"):
        np.savez(name, **entries)
    elif name.endswith(".csv"):
        pd.DataFrame(entries).to_csv(name, index=False)
    else:
        columns = [np.asarray(column).tolist() for column in entries.values()]
        rows = (dict(zip(entries, row, strict=True)) for row in zip(*columns, strict=True))
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def build_columns(template, values, names=NAMES):
    return {template.format(name): column for name, column in zip(names, values.T, strict=True)}


def build_records(count, class_field, score_field, scores):
    rows = zip(NAMES[RANKS[:, :count]].tolist(), scores[:, :count].tolist(), strict=True)
    return [[{class_field: c, score_field: s} for c, s in zip(*row, strict=True)] for row in rows]


def open_files(*names, allow_top_class=False, **options):
    """Open files as `uq evaluate` does, which raises the error of the stored labels."""
    saved = open_saved_outputs(names, ReadConfig(**options), allow_top_class=allow_top_class)
    if isinstance(getattr(saved, "labels", None), InputError):
        raise saved.labels
    return saved


@np.errstate(divide="ignore")
def compute_probabilities(saved):
    (model,) = saved.models
    return softmax(np.concatenate(list(model.read_block(0, model.row_count))), axis=-1)


def assert_label_probabilities(saved, p, y, tolerance=1e-6):
    """Assert the probabilities of the label and of the top class, which ignore the class order."""
    (actual,) = compute_probabilities(saved)
    rows = np.arange(len(y))
    np.testing.assert_allclose(actual[rows, saved.labels], p[rows, y], atol=tolerance)
    np.testing.assert_allclose(actual.max(axis=1), p.max(axis=1), atol=tolerance)


PROBS = build_columns("prob_{}", P)
LAYOUTS = {
    "y.npz": {"logits": Z, "y": Y},
    "label.npz": {"outputs": Z, "label": Y},
    "float targets.npz": {"arr": Z, "targets": Y.astype(float)},
    "splits.npz": {"logits_test": Z, "y_test": Y, "y_train": Y[::-1]},
    "trainer.npz": {"predictions": Z, "label_ids": Y},
    "class names.npz": {"probs": P, "class_names": NAMES, "labels": NAMES[Y]},
    "class order.npz": {"probs": P[:, ::-1], "classes": np.arange(4)[::-1], "y_true": Y},
    "byte names.npz": {"probs": P, "classes": NAMES.astype("S"), "y": NAMES[Y].astype("S")},
    "predicted label.npz": {"probs": P, "label": PREDICTIONS, "ground_truth": Y},
    "alpha.npz": {"alphas": P / P.min(), "labels": Y},
    "log-probabilities.npz": {"probs": log_softmax(Z, axis=1), "labels": Y},
    "percentages.npz": {"out": 100 * P, "labels": Y},
    "sums of members.npz": {"out": 5 * P, "labels": Y},
    "top-k.npz": {"topk_probs": RANKED_P, "topk_indices": RANKS, "labels": Y},
    "predicted label.csv": {**PROBS, "label": NAMES[PREDICTIONS], "actual": NAMES[Y]},
    "label and target.csv": {**PROBS, "label": NAMES[Y], "target": Y},
    "name and index.csv": {**build_columns("p{}", P, range(4)), "label": NAMES[Y], "target": Y},
    "row numbers.csv": {"Obs": range(80), **PROBS, "label": NAMES[Y]},
    "percentages.csv": {**build_columns("{}", 100 * P), "label": NAMES[Y]},
    "suffixes.csv": {**build_columns("{}_prob", P), "label": NAMES[Y]},
    "top probability.csv": {**build_columns("{}", P), "probability": P.max(1), "label": NAMES[Y]},
    "caret.csv": {"obs": np.char.add("C", Y.astype(str)), **build_columns("C{}", P, range(4))},
    "parentheses.csv": {**build_columns("P({})", P), "label": NAMES[Y]},
    "class prefix.csv": {**build_columns("prob_class_{}", P), "label": NAMES[Y]},
    "class ids.npz": {"probs": P[:, ::-1], "class_ids": np.arange(4)[::-1], "labels": Y},
    "openml.csv": {**build_columns("confidence.{}", P), "fold": Y % 2, "correct": NAMES[Y]},
    "ranked names.csv": {
        **build_columns("top{}_label", NAMES[RANKS], "1234"),
        **build_columns("top{}_prob", RANKED_P, "1234"),
        "label": NAMES[Y],
    },
    "ranked indices.csv": {
        **build_columns("class_{}", RANKS, "1234"),
        **build_columns("prob_{}", RANKED_P, "1234"),
        "y": Y,
    },
    "ranked lists.jsonl": {"classes": NAMES[RANKS], "probs": RANKED_P, "label": NAMES[Y]},
    "ranked indices.jsonl": {"indices": RANKS, "probs": RANKED_P, "label": Y},
    "zero-shot.jsonl": {"labels": NAMES[RANKS], "scores": RANKED_P, "gold": NAMES[Y]},
    "class list.jsonl": {"classes": [NAMES[::-1]] * 80, "logits": Z[:, ::-1], "label": 3 - Y},
    "one-hot.jsonl": {"logits": Z, "labels": np.eye(4, dtype=int)[Y]},
    "pipeline.jsonl": {"result": build_records(4, "label", "score", RANKED_P), "label": NAMES[Y]},
    "tokens.jsonl": {
        "top_logprobs": build_records(4, "token", "logprob", np.log(RANKED_P)),
        "target": NAMES[Y],
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_gives_the_same_probabilities_and_labels(name):
    assert_label_probabilities(open_files(save_entries(name, LAYOUTS[name])), P, Y)


@pytest.mark.parametrize(
    ("key", "values", "tolerance"),
    [
        ("probs", (255 * P).round().astype(np.uint8), 0.01),
        ("output", (256 * P).clip(max=255).astype(np.uint8), 0.02),
        ("output", ((256 * P).round().clip(max=255) - 128).astype(np.int8), 0.01),
        ("scores", (100 * P).round().astype(int), 0.02),
        ("votes", _RNG.multinomial(100_000, P), 0.01),
    ],
)
def test_quantized_probabilities_and_counts_are_normalized(key, values, tolerance):
    saved = open_files(save_entries("p.npz", {key: values, "labels": Y}))
    assert_label_probabilities(saved, P, Y, tolerance)
    assert "The values are read as" in saved.notes[0]


BINARY_LAYOUTS = {
    "class 0.csv": {"prob_0": BINARY_P[:, 0], "label": BINARY_Y},
    "logit of class 0.csv": {"logit_0": Z[:, 0] - Z[:, 1], "label": BINARY_Y},
    "class prefix.csv": {"class_0_prob": BINARY_P[:, 0], "label": BINARY_Y},
    "negative.csv": {"prob_negative": BINARY_P[:, 0], "label": BINARY_Y},
    "ham.csv": {"prob_ham": BINARY_P[:, 0], "label": HAM_SPAM[BINARY_Y]},
    "spam.csv": {"spam_prob": BINARY_P[:, 1], "label": HAM_SPAM[BINARY_Y]},
    "spam and indices.csv": {"prob_spam": BINARY_P[:, 1], "label": BINARY_Y},
    "from 1.csv": {"prob_1": BINARY_P[:, 0], "label": BINARY_Y + 1},
    "booleans.csv": {"prob_False": BINARY_P[:, 0], "label": BINARY_Y == 1},
    "percentages.csv": {"probability": 100 * BINARY_P[:, 1], "label": BINARY_Y},
    "log-probability.csv": {"log_prob": np.log(BINARY_P[:, 1]), "label": BINARY_Y},
    "threshold.csv": {"y_prob": BINARY_P[:, 1], "y_pred": BINARY_P[:, 1] > 0.3, "y": BINARY_Y},
    "inverse.csv": {"prob": BINARY_P[:, 0], "pred": BINARY_P.argmax(1), "label": BINARY_Y},
    "class 0.npz": {"prob_0": BINARY_P[:, 0], "labels": BINARY_Y},
}


@pytest.mark.parametrize("name", BINARY_LAYOUTS)
def test_single_column_describes_the_class_that_the_file_implies(name):
    saved = open_files(save_entries(name, BINARY_LAYOUTS[name]))
    assert_label_probabilities(saved, BINARY_P, BINARY_Y)


@pytest.mark.parametrize("names", [["0", "1"], ["ham", "spam"], ["p_ham", "p_spam"]])
def test_selected_column_describes_the_class_in_its_name(names):
    labels = BINARY_Y if "0" in names else HAM_SPAM[BINARY_Y]
    save_entries("t.csv", build_columns("{}", BINARY_P, names) | {"label": labels})
    for name in names:
        saved = open_files("t.csv", columns=[name], kinds=["probs"])
        assert_label_probabilities(saved, BINARY_P, BINARY_Y)


def test_members_may_name_different_binary_classes():
    names = [save_entries(f"{k}.csv", {f"prob_{k}": BINARY_P[:, k]}) for k in range(2)]
    np.testing.assert_allclose(
        compute_probabilities(open_files(*names)), [BINARY_P] * 2, atol=1e-12
    )


INVALID_LAYOUTS = {
    "label and target.csv": ({**PROBS, "label": Y, "target": Y[::-1]}, "label, target holds"),
    "unnamed truth.csv": ({**PROBS, "label": PREDICTIONS, "species": Y}, "label, species holds"),
    "unnamed truth.npz": ({"probs": P, "label": PREDICTIONS, "species": Y}, "label, species"),
    "from 1.npz": ({"logits": Z[Y < 3], "labels": Y[Y < 3] + 1}, "seem to count from 1"),
    "background.npz": ({"logits": np.insert(Z, 0, -9, axis=1), "labels": Y}, "Add 1"),
    "permuted.npz": ({"probs": P[:, ::-1], "preds": PREDICTIONS, "y": Y}, "another class order"),
    "sorted.jsonl": ({"probs": RANKED_P, "pred": PREDICTIONS, "y": Y}, "or are sorted"),
    "sorted.npz": ({"probs": RANKED_P, "y": Y}, "descending order"),
    "top-k.csv": (build_columns("top{}_prob", RANKED_P[:3], "1234") | {"y": Y[:3]}, "descending"),
    "confidences.csv": ({"prob": BINARY_P.max(1), "y": BINARY_Y}, "seem to be confidences"),
    "unordered.jsonl": ({"classes": NAMES[RANKS], "probs": RANKED_P, "y": Y}, "no fixed order"),
    "truncated.jsonl": ({"classes": RANKS[:, :2], "probs": RANKED_P[:, :2]}, "Only uq evaluate"),
    "top logits.npz": ({"indices": RANKS[:, :2], "logits": Z[:, :2]}, "different classes"),
    "inverse.csv": ({"prob_ham": BINARY_P[:, 0], "label": BINARY_Y}, "classes='ham,other'"),
    "logits.npz": ({"probs": Z}, "not a probability. Pass kind='logits'"),
    "votes.npz": ({"votes": _RNG.poisson(20 * P)}, "counts by their row's sum"),
    "outlier.csv": ({"prob": [*BINARY_P[:, 0], 55]}, "55 at row 80"),
    "totals.csv": (build_columns("logit_{}", np.vstack([Z, Z.sum(0)])), "row of totals"),
    "class indices.npz": ({"out": np.stack([Y, PREDICTIONS], 1)}, "like class indices"),
    "float class indices.npz": ({"out": Y.astype(float)}, "like class indices"),
    "class count.npz": ({"logits": Z.T, "classes": NAMES}, "names 4 classes"),
    "class axis.npz": ({"probs": np.stack([P, P, P], axis=-1)}, "axes='row,class,row'"),
    "top class.npz": ({"probs": P.max(1), "preds": PREDICTIONS}, "Only uq evaluate"),
}


@pytest.mark.parametrize("name", INVALID_LAYOUTS)
def test_contradiction_is_rejected_with_its_cause(name):
    entries, expected_message = INVALID_LAYOUTS[name]
    with pytest.raises(InputError, match=expected_message):
        open_files(save_entries(name, entries))


def test_options_resolve_ambiguous_labels():
    for name, options in {
        "unnamed truth.csv": {"annotations": {"labels": "species"}},
        "label and target.csv": {"annotations": {"labels": Y}},
        "permuted.npz": {"class_names": list("3210")},
        "unordered.jsonl": {"class_names": NAMES.tolist()},
    }.items():
        saved = open_files(save_entries(name, INVALID_LAYOUTS[name][0]), **options)
        assert_label_probabilities(saved, P, Y)


def test_members_are_aligned_by_stored_class_names(save_arrays):
    save_entries("a.npz", {"logits": Z, "class_names": NAMES})
    metadata = {"id2label": json.dumps(dict(enumerate(NAMES[::-1].tolist())))}
    save_arrays("b.safetensors", logits=Z[:, ::-1].copy(), metadata=metadata)
    saved = open_files("a.npz", "b.safetensors")
    np.testing.assert_allclose(compute_probabilities(saved), [P, P])
    # Cluster workers must not reopen a file whose values were reordered in memory.
    assert [bool(array.origin.columns) for array in saved.models[0].arrays] == [False, True]


def test_nested_tensor_uses_the_labels_of_its_split():
    splits = {"val": {"logits": Z, "y": Y[::-1].copy()}, "test": {"logits": Z, "y": Y}}
    torch.save(splits, "z.pt")
    assert_label_probabilities(open_files("z.pt", keys=["test.logits"]), P, Y)


def test_label_255_excludes_a_row():
    labels = np.where(Y == 1, 255, Y).astype(np.uint8)
    saved = open_files(save_entries("z.npz", {"logits": Z, "labels": labels}))
    assert_label_probabilities(saved, P[Y != 1], Y[Y != 1])


def test_long_table_is_an_ensemble(rng):
    z, order = Z + rng.normal(size=(3, 80, 4)), rng.permutation(160) + 80
    columns = {"id": [*range(80)] * 3, "seed": np.repeat([7, 8, 9], 80), "label": [*Y] * 3}
    frame = pd.DataFrame(columns | build_columns("logit_{}", z.reshape(240, 4)))
    frame.iloc[[*range(80), *order]].to_csv("long.csv", index=False)
    saved = open_files("long.csv")
    np.testing.assert_allclose(compute_probabilities(saved), softmax(z, axis=-1))
    assert (saved.labels.tolist(), saved.row_index.ids.tolist()) == (Y.tolist(), [*range(80)])
    assert open_files("long.csv", annotations={"ids": "none"}).models[0].row_count == 240
    frame[:-1].to_csv("incomplete.csv", index=False)
    with pytest.raises(InputError, match="none for id 79 and seed 9"):
        open_files("incomplete.csv")


TOP_CLASS_LAYOUTS = {
    "indices.csv": {"true_label": Y, "pred_label": PREDICTIONS, "confidence": P.max(1)},
    "names.csv": {"label": NAMES[Y], "prediction": NAMES[PREDICTIONS], "probability": P.max(1)},
    "pipeline.csv": {"actual": NAMES[Y], "label": NAMES[PREDICTIONS], "score": P.max(1)},
    "floats.csv": {"y_true": 1.0 * Y, "y_pred": 1.0 * PREDICTIONS, "confidence": P.max(1)},
    "flag.csv": {"correct": PREDICTIONS == Y, "max_prob": P.max(1)},
    "percentages.csv": {"is_correct": 1 * (PREDICTIONS == Y), "confidence": 100 * P.max(1)},
    "log-probability.csv": {"y": Y, "y_pred": PREDICTIONS, "logprob": np.log(P.max(1))},
    "tensors.npz": {"labels": Y, "predictions": PREDICTIONS, "confidences": P.max(1)},
    "truncated.jsonl": {
        "logprobs": build_records(2, "token", "logprob", np.log(RANKED_P)),
        "label": NAMES[Y],
    },
}


@pytest.mark.parametrize("name", TOP_CLASS_LAYOUTS)
def test_top_class_predictions_are_read_only_on_request(name):
    predictions = open_files(save_entries(name, TOP_CLASS_LAYOUTS[name]), allow_top_class=True)
    assert isinstance(predictions, TopClassPredictions)
    np.testing.assert_allclose(predictions.confidences, P.max(1))
    np.testing.assert_array_equal(predictions.correct, PREDICTIONS == Y)
    with pytest.raises(InputError, match="Only uq evaluate reads such a table"):
        open_files(name)


def test_binary_top_class_confidence_is_not_the_probability_of_class_1():
    for name, options in (("pred", {}), ("pred", {"columns": ["prob"]}), ("label", {})):
        entries = {"prob": BINARY_P.max(1), name: BINARY_P.argmax(1), "y_true": BINARY_Y}
        predictions = open_files(save_entries("t.csv", entries), allow_top_class=True, **options)
        np.testing.assert_array_equal(predictions.correct, BINARY_P.argmax(1) == BINARY_Y)


def test_top_class_predictions_use_shards_ids_and_external_labels():
    entries = {"id": np.arange(80) + 100, "pred": PREDICTIONS, "confidence": P.max(1)}
    for index, rows in enumerate(np.split(np.arange(80), [30])):
        save_entries(f"part-{index}.csv", {name: column[rows] for name, column in entries.items()})
    assert open_files("part-*.csv", allow_top_class=True).correct is None
    labels = np.where(Y == 0, -100, Y)
    save_entries("y.csv", {"id": entries["id"][::-1], "label": labels[::-1]})
    predictions = open_files("part-*.csv", allow_top_class=True, annotations={"labels": "y.csv"})
    np.testing.assert_array_equal(predictions.correct, (PREDICTIONS == Y)[Y > 0])
    np.testing.assert_array_equal(predictions.row_index.indices, np.flatnonzero(Y))


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"confidence": [*P.max(1)[:-1], 1.5]}, r"must be in \[0, 1\], but is 1.5 in row 79"),
        ({"confidence": [*P.max(1)[:-1], None]}, "is nan in row 79"),
        ({"true_label": [*Y[:-1], None]}, "empty cell in row 79, column 'true_label'"),
        ({"true_label": NAMES[Y]}, "classes='a,b,c'"),
        ({"correct": PREDICTIONS != Y}, "'correct' contradicts"),
    ],
)
def test_invalid_top_class_table_is_rejected(overrides, expected_message):
    save_entries("t.csv", TOP_CLASS_LAYOUTS["indices.csv"] | overrides)
    with pytest.raises(InputError, match=expected_message):
        open_files("t.csv", allow_top_class=True)


@pytest.mark.parametrize("seed", range(8))
def test_no_ordinary_file_is_rejected(seed):
    rng = np.random.default_rng(seed)
    for index in range(25):
        row_count, class_count = rng.choice([1, 2, 3, 5, 12, 40, 150]), rng.integers(2, 5)
        z = rng.choice([0.3, 2, 8]) * rng.normal(size=(row_count, class_count))
        z[:, rng.integers(class_count)] += rng.choice([0, 0, 30, -30])
        y = (z + rng.choice([0, 0, 1, 100]) * rng.gumbel(size=z.shape)).argmax(axis=1)
        p, extension = softmax(z, axis=1), rng.choice(["csv", "csv", "jsonl", "npz"])
        stem, values = [("logit", z), ("prob", p), ("log_prob", np.log(p))][rng.integers(3)]
        names = [np.arange(class_count), NAMES[:class_count]][rng.integers(2)]
        if extension != "csv":
            names, entries = np.arange(class_count), {f"{stem}s": values}
        elif class_count == 2 and rng.random() < 0.5:
            names, entries = np.arange(2), {"y_prob": p[:, 1]}
        else:
            entries = build_columns(f"{stem}_{{}}", values, names)
        entries[rng.choice(["label", "y", "target", "y_true", "actual"])] = names[y]
        extras = {
            "id": rng.permutation(row_count),
            "prediction": names[z.argmax(axis=1)],
            "confidence": p.max(axis=1),
            "correct": z.argmax(axis=1) == y,
            "loss": -np.log(p[np.arange(row_count), y]),
            "fold": rng.integers(class_count, size=row_count),
            "seed": np.full(row_count, 7),
            "text": rng.choice(["a b", "c, d", "e"], row_count),
        }
        entries |= {name: column for name, column in extras.items() if rng.random() < 0.4}
        saved = open_files(save_entries(f"{index}.{extension}", entries))
        assert_label_probabilities(saved, p, y)


def test_model_that_never_predicts_a_rare_class_is_not_rejected(rng):
    p = np.append(rng.beta(1, 20, size=199), 0.499)
    p, y = np.column_stack([1 - p, p]), (rng.random(200) < p).astype(int)
    saved = open_files(save_entries("t.csv", build_columns("prob_{}", p, "01") | {"label": y}))
    assert_label_probabilities(saved, p, y)


def test_shuffled_members_are_detected_across_label_types():
    save_entries("a.npz", {"logits": Z, "y": Y})
    for labels in (NAMES[Y], NAMES[Y].astype("S"), Y.astype(str)):
        save_entries("b.npz", {"logits": Z, "label": labels})
        assert open_files("a.npz", "b.npz").models[0].member_count == 2
        save_entries("c.npz", {"logits": Z[::-1], "label": labels[::-1]})
        with pytest.raises(InputError, match="rows are not the same examples"):
            open_files("a.npz", "c.npz")


def test_masks_stored_as_text_are_compared():
    save_entries("a.npz", {"logits": Z, "attention_mask": Y > 0})
    save_entries("b.csv", {**build_columns("logit_{}", Z), "attention_mask": Y > 0})
    assert open_files("a.npz", "b.csv").models[0].row_count == (Y > 0).sum()
    save_entries("c.csv", {**build_columns("logit_{}", Z), "attention_mask": Y > 1})
    with pytest.raises(InputError, match="masks stored in"):
        open_files("a.npz", "c.csv")


def test_bytes_that_are_not_utf8_stay_distinct():
    values = np.array([b"caf\xe9", b"caf\xe8"])
    assert list_class_names(validate_labels(values, (2,), "y")) == ["caf\\xe8", "caf\\xe9"]
    save_entries("a.npz", {"logits": Z[:2], "ids": values})
    save_entries("b.npz", {"logits": Z[1::-1], "ids": ["caf\\xe8", "caf\\xe9"]})
    saved = open_files("a.npz", "b.npz")
    np.testing.assert_allclose(compute_probabilities(saved), [P[:2]] * 2)
    assert len(set(saved.row_index.ids)) == 2


def test_class_names_ignore_letter_case_except_in_an_alphabet():
    labels = np.array(["SETOSA", "setosa", "virginica", "setosa"], object)
    assert (names := list_class_names(labels)) == ["setosa", "virginica"]
    assert map_to_class_indices(labels, (), names)[0].tolist() == [0, 0, 1, 0]
    assert list_class_names(np.array(list("abcdeABCDE"), object)) == list("ABCDEabcde")


def test_first_line_of_a_label_file_is_not_dropped_to_hide_a_missing_row():
    start = int((Y == 0).argmax())
    p, y, options = P[start:], Y[start:], {"annotations": {"labels": "y.txt"}}
    save_entries("all.csv", build_columns("prob_{}", p))
    save_entries("short.csv", build_columns("prob_{}", np.delete(p, 40, axis=0)))
    for labels, header in ((NAMES[y], "animal"), (y, "0")):
        for lines in (labels, [header, *labels]):
            Path("y.txt").write_text("\n".join(map(str, lines)))
            assert_label_probabilities(open_files("all.csv", **options), p, y)
        Path("y.txt").write_text("\n".join(map(str, labels)))
        with pytest.raises(InputError, match=r"labels have shape|a row may be missing"):
            open_files("short.csv", **options)


def open_array(values, *, is_stacked_list=False, **options):
    stored = StoredOutputs("outputs", "", values, "float64", is_stacked_list=is_stacked_list)
    return open_files(stored, **options)


def test_members_on_the_last_axis_and_sequences_are_not_read_as_members(rng):
    with pytest.raises(InputError, match="axes='row,class,member'"):
        open_array(Z[..., None] + 0.3 * rng.normal(size=(80, 4, 20)))
    with pytest.raises(InputError, match="axes='row,row,class'"):
        open_array(3 * rng.normal(size=(20, 32, 5)))
    assert "--axes row,row,class" in open_array(3 * rng.normal(size=(6, 32, 5))).notes[0]


@pytest.mark.parametrize("shape", [(5, 32, 3), (2, 100, 10), (40, 8, 4), (4, 64, 1000), (8, 64, 1)])
def test_stacked_batches_are_rejected_as_members(rng, shape):
    batches = 3 * rng.normal(size=shape)
    with pytest.raises(InputError, match="Concatenate batches"):
        open_array(batches, is_stacked_list=True)
    saved = open_array(batches, is_stacked_list=True, axes=[("member", "row", "class")])
    assert saved.models[0].member_count == shape[0]


def test_no_small_weak_or_untrained_ensemble_is_rejected(rng):
    for _ in range(200):
        member_count, row_count = rng.choice([2, 3, 5, 20]), rng.choice([1, 2, 5, 20, 200])
        shape = member_count, row_count, rng.choice([2, 3, 10])
        signal = rng.normal(size=shape[1:]) * rng.choice([1, 3])
        untrained = rng.normal(size=(row_count, 4)) @ rng.normal(size=(member_count, 4, shape[2]))
        # Two untrained models can be statistically independent, exactly as two batches are.
        is_decidable = row_count > 20 and member_count > 2
        for z in [signal + rng.normal(size=shape), untrained / 2][: 1 + is_decidable]:
            assert open_array(z, is_stacked_list=True).models[0].member_count == member_count
