"""What runner.cpp does, for a library built for this machine. It runs in a fresh process, with stock TVM alone."""

import sys
from pathlib import Path
from typing import Any


def tensors_in(result: Any) -> list[Any]:
    if hasattr(result, "numpy"):
        return [result]
    return [tensor for item in result or () for tensor in tensors_in(item)]


def main(library: str, folder: str, *inputs: str) -> None:
    import numpy
    import tvm
    from tvm.runtime.vm import VirtualMachine

    machine = VirtualMachine(tvm.runtime.load_module(library), tvm.cpu())
    result = machine["main"](*(tvm.runtime.tensor(numpy.load(path)) for path in inputs))
    for number, tensor in enumerate(tensors_in(result)):
        numpy.save(Path(folder, f"{number}.npy"), tensor.numpy())


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # TVM imports it if it can, which takes seconds
    main(*sys.argv[1:])
