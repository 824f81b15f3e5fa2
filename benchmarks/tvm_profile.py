"""Counts the instructions that an ARM library executes under qemu, and has llvm-mca estimate their cycles."""

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from castplan.backends.runtimes import runtimes_for
from castplan.worker.process import Worker

# A qemu plugin. Debian ships no header for it, so it declares what it uses.
PLUGIN = r"""
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

size_t qemu_plugin_tb_n_insns(void *tb);
void *qemu_plugin_tb_get_insn(void *tb, size_t index), *qemu_plugin_insn_haddr(void *instruction);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void *callback);
void qemu_plugin_register_vcpu_tb_exec_cb(void *tb, void *callback, int flags, void *data);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t id, void *callback);
void qemu_plugin_register_atexit_cb(uint64_t id, void *callback, void *data);
int qemu_plugin_version = PLUGIN_VERSION;

static struct block { struct block *next; uint64_t runs; size_t length; uint32_t code[]; } *blocks;

static void executed(unsigned cpu, struct block *block) { block->runs++; }

static void translated(uint64_t id, void *tb) {
  size_t length = qemu_plugin_tb_n_insns(tb);
  struct block *block = malloc(sizeof *block + 4 * length);
  *block = (struct block){blocks, 0, length};
  memcpy(block->code, qemu_plugin_insn_haddr(qemu_plugin_tb_get_insn(tb, 0)), 4 * length);
  qemu_plugin_register_vcpu_tb_exec_cb(tb, executed, 0, blocks = block);
}

/* The runner opens its inputs once the library is loaded, so counting starts over there. */
static void called(uint64_t id, unsigned cpu, int64_t number, uint64_t folder, const char *path, uint64_t flags) {
  enum { OPENAT = 56, ACCESS_MODE = 3 };
  if (number == OPENAT && !(flags & ACCESS_MODE) && strstr(path, ".npy"))
    for (struct block *block = blocks; block; block = block->next) block->runs = 0;
}

static void finished(uint64_t id, FILE *file) {
  for (struct block *block = blocks; block; block = block->next) {
    fprintf(file, "%lu ", block->runs);
    for (size_t i = 0; i < 4 * block->length; i++) fprintf(file, "%02x", ((uint8_t *)block->code)[i]);
    fputc('\n', file);
  }
  fclose(file);
}

int qemu_plugin_install(uint64_t id, void *info, int argc, char **argv) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
  qemu_plugin_register_vcpu_syscall_cb(id, called);
  qemu_plugin_register_atexit_cb(id, finished, fopen(strchr(argv[0], '=') + 1, "w"));
  return 0;
}
"""
MULTIPLY_ADD = r"fml(a|al2?)\s+v\d+\.(8h|4s)"


@dataclass(frozen=True)
class Block:
    """Straight-line code, and how many times it ran."""

    runs: int
    code: list[str]

    @property
    def instructions(self):
        return self.runs * len(self.code)


def run_library(path, inputs, qemu_model=None, qemu_arguments=()):
    """The tensors that a library's `main` returns, on this machine or under qemu."""
    options = {"qemu_model": qemu_model, "qemu_arguments": qemu_arguments}
    (runtime,) = runtimes_for("tvm", Path(path), options)
    with Worker() as worker:
        session = runtime.open(Path(path), options, worker)
        return session.run(session.arrange(inputs))


def profile(library, inputs, qemu_model):
    """The outputs of one call, and its blocks with the busiest first."""
    os.environ["TVM_NUM_THREADS"] = "1"  # idle threads spin, and that would be counted
    with tempfile.TemporaryDirectory() as scratch:
        plugin, counts = Path(scratch, "plugin.so"), Path(scratch, "counts.txt")
        qemu_major = int(re.search(r"version (\d+)", _output(["qemu-aarch64", "--version"]))[1])
        version = f"-DPLUGIN_VERSION={1 if qemu_major < 9 else 2}"
        _output(["gcc", "-O2", "-shared", "-fPIC", version, "-xc", "-", "-o", plugin], PLUGIN)
        outputs = run_library(library, inputs, qemu_model, ["-plugin", f"{plugin},to={counts}"])

        rows = [(int(runs), bytes.fromhex(code)) for runs, code in map(str.split, counts.read_text().splitlines())]
        rows = [row for row in rows if row[0]]
        Path(scratch, "code").write_bytes(b"".join(code for _, code in rows))
        listing = iter(disassemble(Path(scratch, "code"), "-Dz", "--target=binary", "--architecture=aarch64"))
    blocks = [Block(runs, [next(listing) for _ in range(len(code) // 4)]) for runs, code in rows]
    return outputs, sorted(blocks, key=lambda block: -block.instructions)


def disassemble(path, *options):
    listing = _output(["aarch64-linux-gnu-objdump", "--no-show-raw-insn", *(options or ["-d"]), path])
    return [" ".join(line.split("//")[0].split()) for line in re.findall(r"^ *[0-9a-f]+:\t(.*)", listing, re.M)]


def executed(blocks, pattern=""):
    return sum(block.runs for block in blocks for line in block.code if re.match(pattern, line))


def find_llvm_mca():
    """Before version 17, llvm-mca models every Neoverse as a Cortex-A57."""
    for program in filter(shutil.which, ["llvm-mca", *(f"llvm-mca-{version}" for version in range(30, 16, -1))]):
        if int(re.search(r"version (\d+)", _output([program, "--version"]))[1]) >= 17:
            return program
    return None


def cycles(blocks, cpu, llvm_mca):
    """Each block's cycles in a steady state, with every load a cache hit. Cold blocks count one an instruction."""
    total = executed(blocks)
    hot = [block for block in blocks if block.instructions > total * 1e-5]
    regions = (f"# LLVM-MCA-BEGIN\n{_for_llvm_mca(block.code)}\n# LLVM-MCA-END\n" for block in hot)
    options = ["-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=100", "-all-views=false", "-summary-view"]
    each = re.findall(r"Total Cycles:\s+(\d+)", _output([llvm_mca, *options], "".join(regions)))
    return sum(block.runs * int(took) / 100 for block, took in zip(hot, each, strict=True)) + total - executed(hot)


def _for_llvm_mca(code):
    """A plain branch stands in for jumps, whose addresses it cannot read, and for atomics, which it has no model of."""
    is_unreadable = re.compile(r"(b|b\.\w+|bl|blr|br|ret|cbn?z|tbn?z|adrp?|(ldadd|ldset|ldclr|swp|cas)\w*)( |$)").match
    return "\n".join("b 0" if is_unreadable(line) else line for line in code)


def _output(command, text=None):
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout
