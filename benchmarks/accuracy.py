"""The errors of `uq` and of the textbook BI formula on one ensemble, relative to mpmath.

python benchmarks/accuracy.py FILE
"""

import sys
from pathlib import Path

from alternatives import numpy_script

import uqcli

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from reference import compute_exact_bi

z, *_ = numpy_script.load_arrays(sys.argv[1])
expected = compute_exact_bi(z)
print("| | Rows off by more than 10% | Rows at or below 0 | Worst relative error |")
print("|---|--:|--:|--:|")
for name, compute_bi in (
    ("Textbook", numpy_script.compute_bi),
    ("`uq`", uqcli.bregman_information),
):
    bi = compute_bi(z)
    errors = abs(bi / expected - 1)
    print(f"| {name} | {(errors > 0.1).mean():.0%} | {(bi <= 0).mean():.0%} | {errors.max():.1e} |")
