name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for torch and the pretrained models
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make lint
      - run: make cpp-tools arm-tools browser optimum
      - run: make test
      - run: make test-slow

  other-torch:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        torch: [OLDEST_TORCH, NEWEST_TORCH]  # variables of the Makefile
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for torch and the pretrained models
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make cpp-tools browser
      - run: make arm-tools VENV='.venv-torch-$(TORCH)' CONSTRAINTS='torch==$(TORCH)' TORCH='$(${{ matrix.torch }})'
      - run: make test-torch TORCH='$(${{ matrix.torch }})'

  msvc:
    runs-on: windows-latest
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --constraint constraints.txt .
      - name: Build the C++ examples
        run: |
          cmake -S examples -B build \
            -Dcastplan_DIR="$(python -c 'import castplan; print(castplan.get_cmake_dir())')" \
            -DCMAKE_PREFIX_PATH="$(python -c 'import torch; print(torch.utils.cmake_prefix_path)')"
          cmake --build build --config Release --parallel 2
      - name: Run them
        run: |
          PATH="$(cygpath "$(python -c 'import torch; print(torch.__path__[0])')")/lib:$PATH"
          build/Release/train 100 build/checkpoint.pt
          python examples/convert_model.py build/model.pt
          build/Release/infer build/model.pt
