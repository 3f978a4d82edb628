"""The entry point, which configures the process before NumPy is imported."""

import os
import sys

from uqcli.runtime.garbage_collection import reduce_garbage_collection
lazy from uqcli.cli.app import create_application


def main() -> None:
    """Run `uq`."""
    # The engine has its own threads and calls no BLAS, whose pool takes 40 ms to start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Figures go to files. Jupyter exports a backend that this environment may lack.
    os.environ["MPLBACKEND"] = "agg"
    reduce_garbage_collection()
    create_application(*sys.argv[1:2])(prog_name="uq")


if __name__ == "__main__":
    main()
