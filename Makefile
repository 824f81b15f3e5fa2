PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
APT := $(if $(filter 0,$(shell id -u)),,sudo )env DEBIAN_FRONTEND=noninteractive apt-get -qq

.PHONY: demo test lint benchmark arm-tools

demo: $(VENV)/.core
	$(BIN)/castplan demo

test: $(VENV)/.dev
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.dev
	$(BIN)/python benchmarks/models.py $(ARGS)

# What it takes to build a TVM library for an ARM server, and to run it here. For Debian and Ubuntu.
arm-tools: $(VENV)/.dev
	command -v qemu-aarch64 && command -v aarch64-linux-gnu-g++ && command -v g++ || \
		{ $(APT) update && $(APT) install --yes --no-install-recommends qemu-user g++-aarch64-linux-gnu g++; }
	$(BIN)/python -m castplan.exporters.tvm.fetch_runtime

$(VENV)/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
