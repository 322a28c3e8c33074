PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
DEMO := $(CURDIR)/build/demo

.PHONY: test lint demo test-cpython bench fuzz

test: .venv/has-test
	"$(BIN)/pytest" -n 3 --dist worksteal

lint: .venv/has-lint
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" --strict
	"$(BIN)/lint-imports"

# On a copy of the quickstart, with a state folder of its own.
demo: export PATH := $(BIN):$(PATH)
demo: export CHIO_HOME := $(DEMO)/state
demo: .venv/has-test
	@rm -rf "$(DEMO)" && mkdir -p build && cp -R fixtures/quickstart "$(DEMO)"
	cd build/demo/project && chio-run -- python -m pytest -q
	chioctl receipts --outcome deny --path /secrets
	chioctl verify

test-cpython: .venv/has-test
	"$(BIN)/pytest" tests/outside/test_cpython.py

bench: .venv/has-test
	"$(BIN)/python" benchmarks/bench.py $(BENCH)

fuzz: .venv/has-fuzz
	for target in fuse tokens receipts configuration; do "$(BIN)/python" tests/fuzz/fuzz.py $$target -max_total_time=60 || exit; done

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | .venv/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet --editable '.[$*]'
	@touch $@
