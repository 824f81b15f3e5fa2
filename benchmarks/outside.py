"""What runs in the environments of Optimum and GenAI, without castplan. `processes.in_environment` calls it."""

import itertools
import json
import sys
from functools import partial
from importlib import metadata
from typing import Any

from benchmarks.timing import race, timed, timer


def export_with_optimum(source: str, path: str, weights: dict[str, Any] | None) -> dict[str, Any]:
    """`source` is a checkpoint or a folder of Optimum's own. With no `weights`, they are float16."""
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig, OVModelForCausalLM, OVWeightQuantizationConfig

    def export() -> None:
        if weights is None:
            main_export(source, path, task="text-generation-with-past", ov_config=OVConfig(dtype="fp16"))
        else:
            config = OVWeightQuantizationConfig(**weights)
            OVModelForCausalLM.from_pretrained(source, quantization_config=config, compile=False).save_pretrained(path)

    return {"seconds_to_make": timed(export)[1], "made_by": f"optimum-intel {metadata.version('optimum-intel')}"}


def decode_in_genai(folders: dict[str, Any], prompt: list[int], tokens: int, rounds: int) -> dict[str, Any]:
    """`folders` has each one's path and load options. The first token's time is taken out of the steps'."""
    import numpy
    import openvino
    import openvino_genai

    starts = itertools.count(1)  # GenAI would reuse the cache of a prompt that starts as an earlier one did.

    def generate(pipeline: Any, count: int) -> None:
        start = divmod(next(starts), 100)
        given = openvino.Tensor(numpy.array([[*start, *prompt[2:]]], numpy.int64))
        made = pipeline.generate(given, max_new_tokens=count, ignore_eos=True, do_sample=False).tokens[0]
        if len(made) != count:
            raise RuntimeError(f"GenAI gave {len(made)} tokens of {count}.")

    first, whole = {}, {}
    for name, (path, options) in folders.items():
        pipeline = openvino_genai.LLMPipeline(path, "CPU", **options)
        pipeline.set_generation_config(openvino_genai.GenerationConfig(max_new_tokens=1))  # No folder adds a penalty.
        generate(pipeline, 2)
        first[name], whole[name] = (timer(partial(generate, pipeline, count)) for count in (1, 1 + tokens))
    to_first = {name: min(times) for name, times in race(first, 2).items()}
    times = {
        name: {"first_token": to_first[name], "seconds": [(total - to_first[name]) / tokens for total in totals]}
        for name, totals in race(whole, rounds).items()
    }
    return {"version": metadata.version("openvino-genai"), "times": times}


def answer_in_genai(path: str, question: str, tokens: int) -> dict[str, Any]:
    import openvino_genai

    answer = openvino_genai.LLMPipeline(path, "CPU").generate([question], max_new_tokens=tokens, do_sample=False)
    return {"answer": answer.texts[0], "tokens_a_second": answer.perf_metrics.get_throughput().mean}


if __name__ == "__main__":
    sys.modules["castplan"] = None
    print("\n" + json.dumps(globals()[sys.argv[1]](**json.load(sys.stdin))))
