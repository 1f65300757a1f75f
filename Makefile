# `run`, `test` and `check` set up .venv first. The gpu- targets install nothing, so that they work with
# no network: they use .venv if it is there, and otherwise the python3 on the path.
BIN := .venv/bin
PY ?= $(if $(wildcard .venv/installed),$(BIN)/python,python3)
PROMPT ?= Why is the sky blue?
export PROMPT

.PHONY: run test test-slow check fault-sim gpu-check gpu-sanitize

run: .venv/installed
	$(BIN)/nebulasd generate --depth 4 --temperature 0 --max-tokens 64 -- "$$PROMPT"

test: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: .venv/installed
	$(BIN)/pytest -m slow

check: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p nebulasd
	$(BIN)/lint-imports

fault-sim: .venv/installed
	$(BIN)/python -m tests.scheduler.world 0 $(or $(SEEDS),100000)

gpu-check:
	$(PY) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'gpu-check needs a CUDA device')"
	$(PY) -m pytest -m "gpu and not slow" $(if $(shell $(PY) -c "import xdist" 2>&1),,-n 4)
	$(MAKE) gpu-throughput

gpu-sanitize:
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 $(PY) -m pytest -m gpu tests/kernels

.venv/installed: setup.cfg constraints.txt
	python3 -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

include bench/gpu.mk
