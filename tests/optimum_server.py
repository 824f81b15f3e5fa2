"""Generates from folders with Optimum, for a process that talks to it through `optimum_client`.

It runs in the environment that `make optimum` builds, which has no castplan.
"""

import os
import pickle
import sys
import traceback

replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)

import torch  # noqa: E402
import transformers  # noqa: E402

models = {}


def load(name, package, class_name, path, options):
    models[name] = getattr(__import__(f"optimum.{package}", fromlist=[class_name]), class_name).from_pretrained(
        path, **options
    )


def generate(name, prompt, options):
    return models[name].generate(**as_tensors(prompt), **options).numpy()


def forced_logits(name, prompt, sequences, options):
    """The logits of each step of a generation that is made to follow `sequences`."""

    def force(tokens, scores):
        wanted = torch.from_numpy(sequences)[:, tokens.shape[1], None]
        return torch.full_like(scores, -torch.inf).scatter(1, wanted, 0)

    processors = transformers.LogitsProcessorList([force])
    result = models[name].generate(
        **as_tensors(prompt), **options, logits_processor=processors, output_logits=True, return_dict_in_generate=True
    )
    return torch.stack(result["logits"]).float().numpy()


def as_tensors(prompt):
    return {name: torch.from_numpy(array) for name, array in prompt.items()}


transformers.logging.set_verbosity_error()
while sys.stdin.buffer.peek(1):
    function, *arguments = pickle.load(sys.stdin.buffer)
    try:
        reply = True, globals()[function](*arguments)
    except Exception:
        reply = False, traceback.format_exc()
    pickle.dump(reply, replies)
    replies.flush()
