PYTHON ?= python3
VENV ?= .venv
# More arguments for pytest, the benchmark, the cluster or the kit, as in: make test ARGS='tests/cli -x'
ARGS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Many tests wait for a child or a timeout, so there is a worker more than cores. PyTorch's idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses=$$(($$(nproc) + 1)) --maxprocesses=4 --dist=loadfile --no-loadscope-reorder
CHECKED := dawn_dist tests benchmarks examples cluster conformance

.PHONY: demo test test-slow lint bench conformance cluster gpu-kit
# Two installs into one environment at once would corrupt it.
.NOTPARALLEL:

demo: $(VENV)/.has-hf,cuda
	$(BIN)/dawn compile examples/demo.toml --require verified

test: $(VENV)/.has-test
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(VENV)/.has-test
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check $(CHECKED)
	$(BIN)/ruff format --check $(CHECKED)
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run cluster/slurm.sbatch

# Without its dependencies, OpenVINO comes without its telemetry.
bench: $(VENV)/.has-bench
	$(INSTALL) --no-deps openvino
	$(BIN)/python benchmarks/peers.py $(ARGS)

conformance: $(VENV)/.has-conformance
	$(BIN)/python -m conformance $(ARGS)

cluster: $(VENV)/.has-hf,s3,cuda,rocm
	$(BIN)/python cluster/local.py $(ARGS)

gpu-kit: $(VENV)/.has-hf,cuda,rocm
	$(BIN)/python benchmarks/gpu_kit.py $(ARGS)

# PyTorch goes first and by its exact version, so that pip takes a CPU build wherever one is on offer.
$(VENV)/.torch: constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Dawn needs Python 3.11 or later; set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) $(shell grep '^torch==' constraints.txt)
	@touch $@

# pip compiles no bytecode for an editable install. Where Python may write none, each new process would compile it again.
$(VENV)/.has-%: $(VENV)/.torch pyproject.toml
	$(INSTALL) --editable '.[$*]'
	$(BIN)/python -m compileall -q dawn_dist
	@touch $@
