"""Time every command and public function against its alternatives, and print Markdown tables."""

import argparse
import re
import sys
from importlib import import_module

from timing import ALTERNATIVES_DIRECTORY, HEADER

PARTS = ("commands", "functions", "large", "models", "language_models", "gpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument(
        "parts", nargs="*", choices=PARTS, metavar="PART", help="any of %(choices)s (default: all)"
    )
    add_argument("--only", default="", metavar="PATTERN", help="run only the cases that match")
    add_argument("--runs", type=int, default=3, help="number of runs per median")
    options = parser.parse_args()
    # The alternatives are scripts, which import each other as top-level modules.
    sys.path.append(str(ALTERNATIVES_DIRECTORY))
    for part in options.parts or PARTS:
        print(f"\n## {part}\n\n{HEADER}", flush=True)
        import_module(part).run_benchmarks(re.compile(options.only).search, options.runs)


if __name__ == "__main__":
    main()
