"""The accuracy of a text classifier through `transformers.pipeline`.

python pipeline_script.py MODEL TSV DEVICE [BATCH_SIZE]
"""

import csv
import sys

from transformers import pipeline


def main(model, path, device, batch_size=1):
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    classifier = pipeline("text-classification", model, device=device)
    outputs = classifier([row["text"] for row in rows], batch_size=int(batch_size))
    predictions = (classifier.model.config.label2id[output["label"]] for output in outputs)
    print(sum(p == int(row["label"]) for p, row in zip(predictions, rows, strict=True)) / len(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
