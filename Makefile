# Each target builds what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
CONFIG ?= configs/dqn/cartpole.yaml
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet $(PIP_ARGS) --constraint constraints.txt --editable

.PHONY: train test lint benchmark gpu defaults reproduce

train: .venv/has-core
	$(BIN)/python scripts/train.py --config $(CONFIG) $(ARGS)

test: .venv/has-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/has-bench
	$(BIN)/python benchmarks/speed.py $(ARGS)

gpu: .venv/has-test .venv/has-bench
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU.')"
	$(BIN)/python -m pytest tests/graph/test_gpu.py
	$(BIN)/python benchmarks/speed.py --device cuda $(ARGS)

defaults: .venv/has-envs .venv/has-bench
	$(BIN)/python benchmarks/defaults.py $(ARGS)

reproduce: .venv/has-envs
	$(BIN)/python benchmarks/reproduce.py $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Box2D has no wheel for this Python, and its build runs swig without asking pip for it.
.venv/has-box2d: constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt setuptools swig
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install --quiet --constraint constraints.txt --no-build-isolation box2d-py
	touch $@

.venv/has-test .venv/has-envs: .venv/has-box2d

.venv/has-core: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[$*]"
	touch $@ .venv/has-core
