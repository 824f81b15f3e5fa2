PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile
APT := $(if $(filter 0,$(shell id -u)),,sudo )env DEBIAN_FRONTEND=noninteractive apt-get -qq

CONSTRAINTS ?= --constraint constraints.txt
OLDEST_TORCH := 2.11.0
NEWEST_TORCH := 2.14.1
TORCH ?= $(NEWEST_TORCH)

.PHONY: demo test test-quick test-slow test-torch test-torch-range test-lowest test-genai gpu lint wheel benchmark cpp-tools arm-tools browser optimum genai

demo: $(VENV)/.core
	$(BIN)/castplan demo

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-quick: $(VENV)/.dev
	$(PYTEST) -m "not slow and not lengthy and not hub" $(ARGS)

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow $(ARGS)

# The same tests on another torch, in an environment of its own: make test-torch TORCH=2.12.0
# It adds timm, whose torchvision needs PyPI's build of torch.
test-torch:
	$(MAKE) .venv-torch-$(TORCH)/.timm test VENV=.venv-torch-$(TORCH) CONSTRAINTS=torch==$(TORCH)

test-torch-range:
	$(MAKE) test-torch TORCH=$(OLDEST_TORCH)
	$(MAKE) test-torch TORCH=$(NEWEST_TORCH)

# The same tests on Python 3.10, with the lowest version that pyproject.toml allows of each dependency.
test-lowest: BIN = .venv-lowest/bin
test-lowest: .venv-lowest/.installed
	$(PYTEST) -m "not slow" $(ARGS)

.venv-lowest/.installed: pyproject.toml
	python3.10 -m venv .venv-lowest
	.venv-lowest/bin/pip install --quiet uv
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest --resolution lowest-direct \
		--requirements pyproject.toml --extra hf --extra onnx --extra openvino --extra parquet --extra tvm
	.venv-lowest/bin/pip freeze > .venv-lowest/lowest.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/lowest.txt --editable ".[dev]"
	touch $@

# OpenVINO GenAI pins a version of OpenVINO, so it has an environment of its own.
test-genai: BIN = .venv-genai/bin
test-genai: .venv-genai/.installed
	$(PYTEST) tests/api/test_genai.py $(ARGS)

genai: .venv-genai/.installed

.venv-genai/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-genai
	.venv-genai/bin/pip install --quiet $(shell grep '^torch==' constraints.txt) --editable ".[dev,genai]" openvino-genai
	touch $@

# Every kind of op, format and target on the GPU, or on the CPU if there is none. It needs no network.
# If there is no $(VENV) yet and $(PYTHON) has torch, or PYTHON is given, it uses that and installs nothing.
HAS_OWN_TORCH = $(shell $(PYTHON) -c "import importlib.util as u; print(u.find_spec('torch') and 'yes' or '')")
USES_OWN_PYTHON = $(or $(filter command,$(origin PYTHON)),$(if $(wildcard $(VENV)/.dev),,$(HAS_OWN_TORCH)))
gpu:
	$(if $(USES_OWN_PYTHON),,$(MAKE) $(VENV)/.dev)
	$(if $(USES_OWN_PYTHON),$(PYTHON),$(BIN)/python) tests/run_on_gpu.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

wheel: $(VENV)/.core
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

# Any case of docs/benchmarks.md: make benchmark CASE=speed ARGS="--models distilgpt2"
CASE ?= floats
benchmark: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks $(CASE) $(ARGS)

# For the tests of the C++ headers. For Debian and Ubuntu.
cpp-tools:
	command -v cmake && command -v c++ || { $(APT) update && $(APT) install --yes --no-install-recommends cmake g++; }

# What it takes to build a TVM library for an ARM server, and to run it here. For Debian and Ubuntu.
arm-tools: $(VENV)/.dev
	command -v qemu-aarch64 && command -v aarch64-linux-gnu-g++ && command -v g++ || \
		{ $(APT) update && $(APT) install --yes --no-install-recommends qemu-user g++-aarch64-linux-gnu g++; }
	$(BIN)/castplan fetch-tvm-runtime

# For the tests of the HTML report. For Debian; elsewhere put Chromium or Chrome on the PATH, or set CHROMIUM.
browser:
	command -v chromium || command -v google-chrome || \
		{ $(APT) update && $(APT) install --yes --no-install-recommends chromium fonts-dejavu-core; }

# For the tests and benchmarks of folders. Optimum needs an older transformers, so it has an environment of its own.
# Asked for everything at once, pip would search for many minutes.
# Without its telemetry package, OpenVINO reports nothing.
optimum: .venv-optimum/.installed

.venv-optimum/.installed: Makefile
	$(PYTHON) -m venv .venv-optimum
	.venv-optimum/bin/pip install --quiet $(shell grep '^torch==' constraints.txt) \
		onnxruntime openvino optimum-intel optimum-onnx
	.venv-optimum/bin/pip install --quiet "transformers<5" "sentence-transformers<6" datasets nncf pillow
	.venv-optimum/bin/pip uninstall --quiet --yes openvino-telemetry
	touch $@

$(VENV)/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(CONSTRAINTS) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/pip install --quiet $(CONSTRAINTS) --editable ".[dev]"
	touch $@

$(VENV)/.benchmarks: $(VENV)/.dev
	$(BIN)/pip install --quiet $(CONSTRAINTS) --editable ".[benchmarks]"
	touch $@

$(VENV)/.timm: $(VENV)/.dev
	$(BIN)/pip install --quiet $(CONSTRAINTS) --editable ".[timm]"
	touch $@
