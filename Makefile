PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --only-binary :all: --constraint constraints.txt
# Scoring a safetensors file imports no other dependency, and torch alone takes minutes to install.
DEMO_PACKAGES := numpy rich safetensors typer

.PHONY: demo test lint benchmark benchmark-gpu results samples

demo: .venv/.demo ## Score the sample ensemble.
	$(BIN)/uq bi sample_logits/logits.safetensors

test: .venv/.dev ## Run the tests.
	$(BIN)/pytest

lint: .venv/.dev ## Check style and types.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: .venv/.benchmark ## Time uq beside the alternatives.
	$(BIN)/python -m compileall -q uqcli
	$(BIN)/python benchmarks/run.py

benchmark-gpu: .venv/.dev ## Run the GPU tests, and time uq beside the alternatives on a GPU.
	$(BIN)/pytest -k "cuda or gpu or kernel or tf32"
	$(BIN)/python -m compileall -q uqcli
	$(BIN)/python benchmarks/run.py gpu --runs 1

results: .venv/.dev ## Measure the quality of the evidential recipes.
	$(BIN)/python benchmarks/evidential_mnist.py
	$(BIN)/python benchmarks/evidential_generality.py

samples: .venv/.dev ## Retrain the models behind sample_logits/.
	PATH="$(abspath $(BIN)):$$PATH" sample_logits/remake.sh

.venv/.created: .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' || { \
		echo "uq needs Python 3.15 or later. Install it, and run: make $(MAKECMDGOALS) PYTHON=python3.15" >&2; \
		exit 1; }
	$(PYTHON) -m venv --clear .venv
	@touch $@

.venv/.demo: .venv/.created pyproject.toml constraints.txt
	$(INSTALL) $(DEMO_PACKAGES)
	$(INSTALL) --no-deps --editable .
	@touch $@

.venv/.dev .venv/.benchmark: .venv/.%: .venv/.created pyproject.toml constraints.txt
	$(INSTALL) --editable '.[$*]'
	@touch $@
