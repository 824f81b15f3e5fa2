"""Clocks of machines that do not exist, so that the tuner's choices can be tested on any CPU.

The kernels really run. Only their time is made up, from the work that reaches them.
"""

import torch
from oracle import watch


class Machine:
    """`speeds` are against the FP32 matmul, by the dtype or the name of the kernel. Anything left out is slow."""

    bytes_in_a_row = 0  # Of the last input that was rounded to bytes.

    def __init__(self, monkeypatch, cast_seconds=1e-12, **speeds):
        self.device, self.speeds, self.cast_seconds = torch.device("cpu"), {"float32": 1} | speeds, cast_seconds
        monkeypatch.setattr("castplan.api.measured.Clock", lambda device: self)

    def once(self, function):
        return 1e-6 + sum(self._seconds(*call) for call in watch(function).calls)

    def compare(self, functions, seconds, rounds):
        return {name: self.once(function) for name, function in functions.items()}

    def compare_timers(self, timers, seconds, rounds):
        """A file's speed is given by the first word of its candidate's name, or else by its key below."""
        for timer in timers.values():
            assert timer() > 0
        keys = {"FP32": "float32", "float16 weights": "widened", "float16 weights, widened as they load": "once"}
        keys["bfloat16 throughout"] = "throughout"
        bare = {name: name.removesuffix(", with an int8 cache") for name in timers}
        speeds = {name: self.speeds.get(keys.get(own, own.split()[0]), 1) for name, own in bare.items()}
        return {
            name: 1 / speeds[name] / (1 if name == bare[name] else self.speeds.get("int8_cache", 1)) for name in bare
        }

    def least_of(self, timers):
        """A scheme's speed is given by its name. Any other with integers is slow."""
        for timer in timers.values():
            assert timer() > 0
        return {name: 1e-3 / self.speeds.get(name, 1 if name.startswith("float") else 0.1) for name in timers}

    def remembered(self, key, names, measure):
        return measure()

    def fast_dtypes(self, ask):
        assert set(ask()) <= {"float16", "bfloat16"}
        return [dtype for dtype in ("float16", "bfloat16") if dtype in self.speeds]

    def _seconds(self, name, floats, result):
        if name in ("_to_copy", "to"):
            self.bytes_in_a_row = result.shape[-1] if result.dtype == torch.uint8 else self.bytes_in_a_row
            return result.numel() * self.cast_seconds
        dtype = str(floats[0].dtype).removeprefix("torch.") if floats else ""
        if name in ("addmm", "mm"):
            return result.numel() * floats[-1].shape[0] * 1e-9 / self.speeds.get(dtype, 0.1)
        if name == "qlinear_pointwise":
            return result.numel() * self.bytes_in_a_row * 1e-9 / self.speeds.get("int8", 0.1)
        kernel = {"linear_dynamic_fp16": "packed", "_linear_pointwise": f"prepacked_{dtype}"}.get(name)
        return result.numel() * floats[0].shape[-1] * 1e-9 / self.speeds.get(kernel, 0.1) if kernel else 0
