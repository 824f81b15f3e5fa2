"""Optimum's own classes on a folder, and the oracle for what they generate.

Optimum needs an older transformers, so it runs in another process, in the environment that `make optimum` builds.
"""

import os
import pickle
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

PYTHON = Path(os.environ.get("OPTIMUM_PYTHON") or Path(__file__).parents[1] / ".venv-optimum" / "bin" / "python")


class Optimum:
    def __enter__(self):
        command = [PYTHON, Path(__file__).with_name("optimum_server.py")]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def ask(self, *request):
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        is_done, result = pickle.load(self._process.stdout)
        if not is_done:
            raise RuntimeError(result)
        return result

    def load(self, name, saved):
        """With the very class that `save` told the user to import."""
        _, package, _, class_name = saved.how_to_load[1].split()
        self.ask("load", name, package.removeprefix("optimum."), class_name, str(saved.path), {})

    def generate(self, name, prompt, **options):
        return torch.from_numpy(self.ask("generate", name, as_arrays(prompt), options))

    def forced_logits(self, name, prompt, reference):
        arguments = name, as_arrays(prompt), reference.sequences.numpy(), greedily(len(reference.logits))
        return torch.from_numpy(self.ask("forced_logits", *arguments))


class Reference(NamedTuple):
    sequences: torch.Tensor
    logits: torch.Tensor  # By step, row and token.

    def errors(self, logits):
        """At each step, the larger of the probability that has moved and the L2 error against a typical step."""
        want, got = self.logits.double(), logits.double()
        sizes = want.flatten(1).norm(dim=1)
        l2 = (got - want).flatten(1).norm(dim=1) / sizes.clamp(min=sizes.square().mean().sqrt())
        return torch.maximum(l2, self._moved(logits)).nan_to_num(torch.inf)

    def error(self, logits):
        """The metric `logits` over all the steps together."""
        l2 = (logits.double() - self.logits).norm() / self.logits.double().norm()
        return torch.maximum(l2, self._moved(logits).mean()).nan_to_num(torch.inf).item()

    def _moved(self, logits):
        return (logits.double().softmax(-1) - self.logits.double().softmax(-1)).abs().sum(-1).mean(-1) / 2


def greedily(tokens):
    return {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}


def reference_for(model, prompt, steps):
    result = model.generate(**prompt, **greedily(steps), output_logits=True, return_dict_in_generate=True)
    return Reference(result["sequences"], torch.stack(result["logits"]))


def as_arrays(prompt):
    return {name: tensor.numpy() for name, tensor in prompt.items()}
