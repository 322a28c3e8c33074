PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
ADAPTERS := $(CURDIR)/build/adapters
DEMO := $(CURDIR)/build/demo

.PHONY: test test-all lint docs demo demo-fleet test-fleet test-adapters test-agents test-browser test-network test-credentials test-toolchains test-cpython test-container test-kernels bench bench-parts bench-fleet fuzz

test: .venv/has-test
	"$(BIN)/pytest" -n 3 --maxschedchunk 1

test-all: .venv/has-test
	CHIO_TEST_ALL=1 "$(BIN)/pytest" -n 3 --maxschedchunk 1

lint: .venv/has-lint
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" --strict
	"$(BIN)/lint-imports"

docs: .venv/has-test
	"$(BIN)/python" scripts/generate_docs.py

# On a copy of the quickstart, with a state directory of its own. ROUTE=openai takes a real model in place of the script.
demo: .venv/has-test
	@rm -rf "$(DEMO)"
	"$(BIN)/python" -B fixtures/demo.py "$(DEMO)" $(if $(ROUTE),--route "$(ROUTE)")

# The harnesses have an environment of their own, which uv fills in seconds, and a network with no route out.
test-adapters: .venv/has-test
	"$(BIN)/python" -m venv --without-pip "$(ADAPTERS)"
	"$(BIN)/python" -m pip --python "$(ADAPTERS)" install --quiet uv
	"$(ADAPTERS)/bin/uv" pip install --quiet --python "$(ADAPTERS)" --editable '.[test,inspect,mini-swe-agent,openai-agents]'
	"$(BIN)/python" tests/support/altered_host.py 'from own_network import run; run(sys.argv[2:])' \
		"$(ADAPTERS)/bin/pytest" tests/outside/adapters

demo-fleet: .venv/has-test .venv/has-ray
	@rm -rf "$(DEMO)-fleet"
	"$(BIN)/python" -B fixtures/demo.py "$(DEMO)-fleet" --tasks 6

# As root. TASKS=20 is quicker than the 300.
test-fleet: .venv/has-test .venv/has-ray
	CHIO_TEST_TASKS=$(or $(TASKS),300) "$(BIN)/pytest" -s tests/outside/test_batches.py tests/outside/test_fleet_trial.py

test-agents: .venv/has-test
	"$(BIN)/pytest" -s tests/outside/test_agents.py tests/outside/test_resumed_agents.py

test-browser: .venv/has-test
	"$(BIN)/pytest" tests/outside/test_report_in_a_browser.py tests/outside/test_shell_completion.py

test-network: .venv/has-test
	"$(BIN)/pytest" tests/outside/test_network_clients.py tests/outside/test_dev_server.py

test-toolchains: .venv/has-test
	"$(BIN)/pytest" -s tests/outside/test_toolchains.py tests/outside/test_downloaded.py tests/outside/test_projects.py tests/outside/test_system_programs.py

test-credentials: .venv/has-test
	"$(BIN)/pytest" tests/outside/test_credentials.py

test-cpython: .venv/has-test
	"$(BIN)/pytest" tests/outside/test_cpython.py

# As root. CONTAINER="--help" lists the options, such as one user or a command of your own.
test-container: .venv/has-test
	"$(BIN)/python" -B tests/container/run.py $(CONTAINER)

# KERNELS="--help" lists the options, such as one guest or one job.
test-kernels: .venv/has-test
	"$(BIN)/python" -B tests/kernels/run.py $(KERNELS)

bench: .venv/has-test
	"$(BIN)/python" benchmarks/bench.py $(BENCH)

bench-parts: .venv/has-test
	"$(BIN)/python" benchmarks/model_latency.py
	"$(BIN)/python" benchmarks/credential_cost.py
	"$(BIN)/python" benchmarks/budget_use.py
	"$(BIN)/python" benchmarks/fork_cost.py
	"$(BIN)/python" benchmarks/exec_cost.py
	"$(BIN)/python" benchmarks/session_cost.py
	"$(BIN)/python" benchmarks/broker_stalls.py
	"$(BIN)/python" benchmarks/connections.py
	"$(BIN)/python" benchmarks/ledger_rate.py
	"$(BIN)/python" benchmarks/churn.py

bench-fleet: .venv/has-test .venv/has-ray
	"$(BIN)/python" benchmarks/task_cost.py

fuzz: .venv/has-fuzz
	for target in fuse tokens receipts configuration; do "$(BIN)/python" tests/fuzz/fuzz.py $$target -max_total_time=60 || exit; done

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | .venv/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet --no-compile --editable '.[$*]'
	@# On every core, which pip does not do. A confined supervisor can't cache what it imports late.
	@-"$(BIN)/python" -m compileall -qq -j0 -x /site-packages/ray/ .venv/lib chio_sandbox fixtures/probes
	@touch $@
