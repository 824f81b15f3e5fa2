"""The tvm format: a shared library with its weights, for TVM's Relax virtual machine.

A program goes through `flat`, `blocks`, `importer`, `lowering`, `schedules` and `compiling`. Those import TVM,
so they are imported late, once the format has checked that it is installed.
"""

from typing import TYPE_CHECKING

from castplan.backends.writing.formats import FORMATS
from castplan.backends.writing.job import Job, Written
from castplan.fx.portable import Exportable
from castplan.inputs.samples import Batch

if TYPE_CHECKING:
    import tvm

__all__ = ["relax_module", "write"]


def write(job: Job[Exportable], cpu: str | None = None, fixed_sizes: bool = False) -> Written:
    from castplan.backends.tvm.export import export

    return export(job, cpu, fixed_sizes)


def relax_module(source: Exportable, batch: Batch) -> "tvm.IRModule":
    """Plain Relax ops with the weights bound, for any target. Sizes are those of `batch`, and sums are FP32."""
    FORMATS["tvm"].require()
    from castplan.backends.tvm.flat import flatten
    from castplan.backends.tvm.importer import import_program

    return import_program(flatten(source, batch))[0]
