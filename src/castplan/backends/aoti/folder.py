"""A folder of AOTInductor packages, which C++ can generate from. Each one's metadata says what it takes and gives."""

import shutil
from collections.abc import Sequence
from dataclasses import replace

from castplan.backends.aoti.file import MACHINE_CODE_NOTE, Package, check_can_compile, compiled
from castplan.backends.writing.folders import written_folder
from castplan.backends.writing.job import Job, Written
from castplan.base.generation import FILE_NAMES, PAST, PRESENT, cache_names
from castplan.fx.generating import Generating
from castplan.metrics.outputs import named_outputs
from castplan.programs.generation import CROSS, DECODER, ENCODER

_NAMES = FILE_NAMES["aoti"]
_ADVICE = 'Convert with target="aoti", which searches there, or with a tighter tolerance.'


def write(job: Job[Generating]) -> Written:
    check_can_compile(job.device)
    packages = _compile(job)
    for name, package in packages.items():
        shutil.copyfile(package.path, job.path / name)
    notes = [MACHINE_CODE_NOTE, "The metadata of each package names its inputs and outputs, in their order."]
    notes += ["A weight that the encoder and the decoder share is in both packages."] if len(packages) > 1 else []
    operators = sorted({name for package in packages.values() for name in package.operators})
    return replace(written_folder(job, notes, (), _ADVICE), operators=operators)


def _compile(job: Job[Generating]) -> dict[str, Package]:
    source = job.source
    files = {ENCODER: _NAMES.encoder, CROSS: str(_NAMES.cross), DECODER: _NAMES.decoder}
    files = files if ENCODER in source.entries else {DECODER: _NAMES.alone}
    cache_count = len(source.layout.cache_shapes)
    side = "decoder" if ENCODER in source.entries else ""
    packages = {}
    for name, entry in source.entries.items():
        inputs = [port for port in entry.interface.names if not port.endswith("]")]
        outputs = [port for port, _ in named_outputs(entry.outputs) if not port.endswith("]")]
        if name == DECODER:
            inputs += cache_names(PAST, cache_count, side)
            inputs += cache_names(PAST, len(entry.interface.names) - len(inputs), "encoder")
            outputs += cache_names(PRESENT, cache_count, side)
        if name == CROSS:
            outputs += cache_names(PRESENT, len(named_outputs(entry.outputs)), "encoder")
        metadata: dict[str, Sequence[object]] = {
            "inputs": inputs,
            "outputs": outputs,
            "cache_dtype": [job.plan.cache],
            "cache_shapes": [size for shape in source.layout.cache_shapes for size in shape],
            "end_tokens": source.origin.end_tokens,
        }
        words = {key: " ".join(map(str, values)) for key, values in metadata.items()}
        packages[files[name]] = compiled(replace(job, source=entry), words)  # type: ignore[arg-type]
    return packages
