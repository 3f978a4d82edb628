"""A typical pandas and pyarrow script that scores a table and saves the per-row results.

python pandas_script.py score FILE -o FILE
"""

import sys

import numpy as np
import pandas as pd
from numpy_script import compute_scores

_, _, path, _, output_path = sys.argv
if path.endswith(".jsonl"):
    table = pd.read_json(path, lines=True, engine="pyarrow")
    logits = np.stack(table["logits"].to_numpy())
else:
    table = pd.read_csv(path, engine="pyarrow") if path.endswith(".csv") else pd.read_parquet(path)
    logits = table.filter(like="logit_").to_numpy()

scores = pd.DataFrame({"id": table["id"], **compute_scores(logits)})
print((scores["prediction"] == table["label"]).mean(), scores.iloc[:, 2:].describe())
if output_path.endswith(".jsonl"):
    scores.to_json(output_path, orient="records", lines=True)
else:
    getattr(scores, f"to_{output_path.rpartition('.')[2]}")(output_path)
