PYTHON ?= python$(shell cat .python-version)
VENV := .venv
BIN := $(VENV)/bin
# The runtime of 32-bit ARM devices. It exists only for Python 3.11 on Linux, and needs numpy 1.
OLD_PYTHON ?= python3.11
OLD_VENV := .venv-tflite
# Building the packages needs no TensorFlow.
DEB_VENV := .venv-deb
PROBE_SOURCES := agent/callwarden/sources/capture
PROBE_OUT ?= $(PROBE_SOURCES)
BENCHMARKS := $(patsubst benchmarks/%.py,bench-%,$(shell grep -l '^if __name__ == "__main__"' benchmarks/*.py))
# One more than the cores, since many tests wait for a broker or an agent.
TEST_WORKER_COUNT ?= $(shell expr $$(nproc) + 1)
ARCHITECTURES ?= amd64 arm64 armhf
# With PUBLISH=1, a benchmark writes its tables into docs/benchmarks.md.
RUN_PYTHON_MODULE = $(if $(PUBLISH),CALLWARDEN_PUBLISH=$(PUBLISH) )$(BIN)/python -m

.PHONY: help demo deb test test-packaging test-arm test-arm-kernels fuzz lint format benchmarks $(BENCHMARKS)
.PHONY: probe call-tables references recordings sample-model constraints clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-18s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

$(VENV)/ready: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[trainer,fleet,dev]'
	touch $@

$(OLD_VENV)/ready: pyproject.toml
	mkdir -p $(OLD_VENV)
	if $(OLD_PYTHON) -c 'import ensurepip, sys; sys.exit(sys.platform != "linux")' 2> /dev/null; then \
		$(OLD_PYTHON) -m venv --clear $(OLD_VENV) && \
		$(OLD_VENV)/bin/pip install --quiet tflite-runtime==2.14.0 'numpy<2' click cryptography dacite ijson orjson paho-mqtt psutil tabulate && \
		$(OLD_VENV)/bin/pip install --quiet --no-deps --editable . ; fi
	touch $@

$(DEB_VENV)/ready:
	$(PYTHON) -m venv $(DEB_VENV)
	$(DEB_VENV)/bin/pip install --quiet packaging
	touch $@

demo: $(VENV)/ready ## Trace, search, quantize and report, all on this machine
	$(BIN)/callwarden demo

deb: $(DEB_VENV)/ready ## Build the Debian packages into dist/ (needs mmdebstrap and patchelf)
	PYTHONPATH=agent $(DEB_VENV)/bin/python packaging/deb.py --architectures $(ARCHITECTURES)

test: $(VENV)/ready $(OLD_VENV)/ready ## Run the tests
	$(BIN)/pytest --numprocesses $(TEST_WORKER_COUNT) --dist worksteal

test-packaging: $(VENV)/ready ## Build the packages, install them elsewhere and run them
	$(BIN)/pytest -m packaging

test-arm: $(VENV)/ready ## Only compare the ARM packages' verdicts with this machine's, under qemu-user
	$(BIN)/pytest -m packaging tests/devices/test_architectures.py

test-arm-kernels: $(VENV)/ready ## Check live capture on ARM kernels (slow; needs qemu-system-arm and cpio)
	$(BIN)/pytest -rP tests/devices/arm_kernels.py

fuzz: $(VENV)/ready ## Fuzz the parsers
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.fuzz

lint: $(VENV)/ready ## Check style, types and imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy packaging/*.py
	$(BIN)/lint-imports

format: $(VENV)/ready ## Format the code
	$(BIN)/ruff format .

benchmarks: $(BENCHMARKS) ## Run every benchmark; bench-NAME runs only benchmarks/NAME.py, with the options in ARGS

bench-logs bench-stages: $(OLD_VENV)/ready

$(BENCHMARKS): bench-%: $(VENV)/ready
	$(RUN_PYTHON_MODULE) benchmarks.$* $(ARGS)

.PHONY: bench-intrusions
bench-intrusions: $(VENV)/ready ## Play intrusions on a simulated terminal (needs root; options go in ARGS)
	$(RUN_PYTHON_MODULE) benchmarks.intrusions $(ARGS)

probe: ## Compile the eBPF probe (needs clang-14 and llvm-14)
	cd $(PROBE_SOURCES) && for name in probe layout; do \
		output=$(abspath $(PROBE_OUT))/$$name.o && \
		clang-14 -target bpfel -ffreestanding -O2 -g -Wall -Werror -fdebug-compilation-dir=. -c $$name.c -o $$output && \
		llvm-strip-14 --strip-debug --remove-section=.BTF.ext --remove-section=.rel.BTF.ext $$output || exit; done

call-tables: $(VENV)/ready ## Regenerate the tables of system call numbers
	$(BIN)/python scripts/call_tables.py > agent/callwarden/events/syscall_table.tsv

references: $(VENV)/ready ## Regenerate the references of commands, settings and the policy in docs/
	$(BIN)/python -m scripts.references

recordings: $(VENV)/ready ## Trace the demo's sample programs again (needs strace)
	$(BIN)/python -m callwarden_trainer.demo.samples

sample-model: $(VENV)/ready ## Train the bundle that `callwarden bench` times by default
	$(BIN)/python -m scripts.sample_model

constraints: $(VENV)/ready ## Pin the installed versions of the direct dependencies
	$(BIN)/python scripts/constraints.py > constraints.new && mv constraints.new constraints.txt

clean: ## Remove environments and build output
	rm -rf $(VENV) $(OLD_VENV) $(DEB_VENV) build dist
