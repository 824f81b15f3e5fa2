"""The C++ with which a library refuses a CPU that lacks its instructions, sizes that it is not for, and bad indices."""

import sys
from collections.abc import Sequence
from importlib.resources import files
from string import Template

import tvm
from tvm import relax

from castplan.backends.tvm.cpus import Cpu
from castplan.backends.writing import guards
from castplan.base.characters import quoted_as_bytes
from castplan.inputs.conditions import Condition
from castplan.inputs.interface import Interface
from castplan.inputs.sentences import sentence

IN_RANGE = "castplan_in_range"
_ADMIT_CPU, _ADMIT_SIZES = "castplan_admit_cpu", "castplan_admit_sizes"
# By LLVM's name for a feature: where Linux reports it, and its bit there.
_ON_ARM = {
    "fullfp16": ("AT_HWCAP", 10),
    "dotprod": ("AT_HWCAP", 20),
    "fp16fml": ("AT_HWCAP", 23),
    "i8mm": ("AT_HWCAP2", 13),
    "bf16": ("AT_HWCAP2", 14),
}
_ON_X86 = "avx avx2 fma bmi2 avx512f avx512vl avx512bw avx512dq avx512vbmi avx512vbmi2 avx512bf16".split()


def source(cpu: Cpu, interface: Interface, assumed: Sequence[Condition] | None) -> str:
    """`assumed` are the exporter's own conditions on sizes. It is None if the sizes are fixed."""
    advice = "which this CPU lacks. Build it for this one"
    on_cpu = [
        (test, f"This library is for {cpu.target.attrs['mcpu']}, and needs {feature}, {advice}")
        for feature, test in _feature_tests(cpu).items()
    ]
    on_sizes = []
    if assumed is not None:
        tensors = (index for index, slot in enumerate(interface.slots) if slot.dtype)
        places = {index: place for place, index in enumerate(tensors)}
        language = guards.in_cpp(lambda index, axis: f"double(tensor(inputs[{places[index]}]).shape[{axis}])")
        wanted = (
            *guards.guards_of(interface),
            *(guards.Guard(condition, sentence(condition, interface.names)) for condition in assumed),
        )
        on_sizes = [(guards.translate(guard.condition, language), guard.message) for guard in wanted]
    template = Template(files("castplan.backends.tvm").joinpath("checks.cpp.in").read_text())
    return template.substitute(cpu=_refusals(on_cpu, "RuntimeError"), sizes=_refusals(on_sizes, "ValueError"))


def _refusals(required: Sequence[tuple[str, str]], kind: str) -> str:
    return "\n  ".join(f'if (!({test})) return refuse("{kind}", {quoted_as_bytes(text)});' for test, text in required)


def _feature_tests(cpu: Cpu) -> dict[str, str]:
    if not cpu.is_arm:
        return {name: f'__builtin_cpu_supports("{name}")' for name in _ON_X86 if name in cpu.features}
    if sys.platform != "linux" and not cpu.is_foreign:
        return {}
    return {name: f"getauxval({word}) >> {bit} & 1" for name, (word, bit) in _ON_ARM.items() if name in cpu.features}


def relax_pipeline() -> tvm.transform.Pass:
    """The CPU is checked before any compiled code runs, and the sizes after TVM has checked the ranks."""
    on_sizes, on_cpu = _calling_first(_ADMIT_SIZES), _calling_first(_ADMIT_CPU)
    return tvm.transform.Sequential([on_sizes, relax.get_pipeline("default"), on_cpu])


def _calling_first(name: str) -> tvm.transform.Pass:
    @tvm.transform.module_pass(opt_level=0)
    def insert(module: tvm.IRModule, _: object) -> tvm.IRModule:
        main, builder = module["main"], relax.BlockBuilder()
        call = builder.normalize(relax.Call(relax.ExternFunc(name), list(main.params), ty_args=[relax.TupleType([])]))
        first = relax.BindingBlock([relax.VarBinding(relax.Var(name, call.ty), call)])
        body = relax.SeqExpr([first, *main.body.blocks], main.body.body)
        module["main"] = builder.normalize(relax.Function(main.params, body, main.ret_ty, False, main.attrs))
        return module

    return insert
