"""The .pt2 format, for `torch.export.load`."""

import io
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from castplan.backends.writing._compat import saved_as_if_on
from castplan.backends.writing.archives import copy_archive
from castplan.backends.writing.job import Job, Written
from castplan.backends.writing.text_results import drop_text, text_notes, with_text
from castplan.backends.writing.torch_files import written_for_torch
from castplan.base.errors import CastplanError, summary
from castplan.base.files import ArchiveFile
from castplan.fx._compat import set_guards
from castplan.fx.nodes import name_of
from castplan.fx.portable import Exportable, custom_operators, nodes_of
from castplan.process._compat import pytree
from castplan.process.devices import is_present


def write(job: Job[Exportable]) -> Written:
    program = job.source.exported()
    set_guards(program, job.source.guards_on_the_call(job.device))
    _forget_origins(program)
    if job.device != job.source.device and is_present(job.device):
        program = move_to_device_pass(program, job.device)
    _loosen_data_dependent_sizes(program)
    drop_text(program)  # The stock loader fails on it.
    # Torch insists on this suffix, and the name must differ from the draft's.
    archive = job.path.with_name("program.pt2" if job.path.name != "program.pt2" else "draft.pt2")
    try:
        with ArchiveFile(archive) as file:
            torch.export.save(program, file)
    except OSError:
        raise
    except Exception as error:  # Torch pickles the user's own objects, which may raise anything.
        raise CastplanError(
            f"torch.export.save failed ({summary(error)}). Check that every argument that is not a tensor is a "
            "number, a string or None."
        ) from error
    loader, notes = "torch.export.load(path).module()", text_notes(job.source.outputs)
    written = replace(written_for_torch(job, loader, custom_operators(program), notes), complete=with_text)
    if is_present(job.device):
        archive.replace(job.path)
        return written
    _relabel(archive, job.path, job.source.device, job.device)
    return replace(written, stand_in=archive)


def _forget_origins(program: ExportedProgram) -> None:
    """The loader checks sizes only if the file has example inputs, so zeros take the place of the user's sample."""
    program.example_inputs = pytree.tree_map_only(torch.Tensor, torch.zeros_like, program.example_inputs)
    for node in nodes_of(program.graph_module):
        node.meta.pop("stack_trace", None)  # It has the paths and the lines of the model's source.


def _loosen_data_dependent_sizes(program: ExportedProgram) -> None:
    """The stock loader fails once it learns that such a size is one number. The graph still asserts that number."""
    for node in nodes_of(program.graph_module):
        claim = str(value) if isinstance(value := node.meta.get("val"), torch.SymBool) else ""
        if re.fullmatch(r"Eq\(u\d+, \d+\)", claim) and all(map(_is_assertion, node.users)):
            node.meta["val"] = True
    for size, bounds in program.range_constraints.items():
        if str(size).startswith("u") and bounds.is_singleton():
            program.range_constraints[size] = type(bounds)(bounds.lower, bounds.upper + 1)


def _is_assertion(node: torch.fx.Node) -> bool:
    return name_of(node) == "aten::_assert_scalar"


def _relabel(archive: Path, result: Path, old: torch.device, new: torch.device) -> None:
    """No tensor can be made on an absent device, but the archive only names devices: in its JSON and its pickles."""

    def relabel(item: dict[str, Any]) -> dict[str, Any]:
        is_old = item.keys() == {"type", "index"} and item["type"] == old.type
        return {"type": new.type, "index": new.index or 0} if is_old else item

    def in_json(content: bytes) -> bytes:
        return json.dumps(json.loads(content, object_hook=relabel)).encode()

    def in_examples(content: bytes) -> bytes:
        """The example inputs are safe to unpickle, since castplan has just saved them."""
        return content and saved_as_if_on(torch.load(io.BytesIO(content), weights_only=False), new)

    copy_archive(archive, result, {"*.json": in_json, "*/sample_inputs/*": in_examples})
