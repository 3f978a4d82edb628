"""Argument parsing and output that the examples share."""

import argparse
import csv
from pathlib import Path

import numpy as np


def create_parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("results"), help="output directory"
    )
    return parser


def save_results(output_directory, name, figure, rows):
    """Write NAME.png and NAME.csv, and print the table as Markdown."""
    output_directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_directory / f"{name}.png", dpi=110)
    with open(output_directory / f"{name}.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    cells = [
        [
            f"{cell:#.3g}" if isinstance(cell, float | np.floating) else str(cell)
            for cell in row.values()
        ]
        for row in rows
    ]
    for line in (rows[0], ["---"] * len(rows[0]), *cells):
        print(f"| {' | '.join(line)} |")
    print(f"\nSaved {output_directory / name}.png and .csv\n")
