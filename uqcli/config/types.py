"""Option values and column conventions.

The literals are plain assignments, because `get_args` returns nothing for a `type` alias.
"""

from typing import Any, Literal

Kind = Literal["logits", "probs", "evidence", "alpha"]
Combine = Literal["logits", "probs", "evidence"]
Reduce = Literal["mean", "max", "sum"]
Precision = Literal["float32", "float64"]
ComputeDtype = Literal["float32", "bfloat16", "float16"]
ConformalMethod = Literal["lac", "aps"]
Role = Literal["labels", "ids", "mask"]
Split = Literal["train", "test"]
Interpolation = Literal["bilinear", "bicubic"]
RecipeName = Literal["default", "classic"]
SoftmaxRecipeName = Literal["default", "paper"]
Loss = Literal["belief", "type2", "cross-entropy", "squared", "re-edl"]
Evidence = Literal["exp", "softplus", "relu"]
ReportFormat = Literal["table", "json", "markdown", "csv", "jsonl"]

InputLayout = Literal["model", "evidence", "sides", "model and candidate"]
"""The items are the members of one model, of any kind or of evidence; or each is a side of a
divergence; or all but the last are members."""

type Axes = tuple[str, ...]
type Columns = dict[str, Any]
"""Per-row NumPy arrays or torch tensors, by column name."""

DISABLED = "none"
"""The value of `labels`, `ids` or `mask` that ignores a stored annotation."""

PREDICTION_COLUMNS = ("prediction", "prediction_b")
NO_PREDICTION = -1
"""The predicted class of a row in which the members' masks leave no class."""
