"""Puts each case's report between its markers in the manual: `<!-- benchmarks: CASE -->` and `<!-- end -->`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import ROOT, results
from benchmarks.cases import NAMES, case_named

FOLDER = ROOT / "docs"
MARKED = re.compile(r"(<!-- benchmarks: (?P<case>\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def small(number: float) -> str:
    """An error, as the manual writes it: 3.5e-3."""
    return re.sub(r"e([+-])0", r"e\1", f"{number:.1e}").replace("e+", "e")


def section(case: str, entries: dict[str, Any]) -> str:
    titles_by_machine: dict[str, list[str]] = {}
    for title, entry in entries.items():
        titles_by_machine.setdefault(_described(entry["machine"]), []).append(title)
    notes = [
        f"Measured on {machine}" + (f": {'; '.join(titles)}." if len(titles_by_machine) > 1 else ".")
        for machine, titles in titles_by_machine.items()
    ]
    return "\n\n".join([case_named(case).report(figures_of(entries)), *notes])


def updated(page: str, folder: Path = results.FOLDER) -> str:
    """A case that has no figures in the folder keeps the text that it has."""

    def replacement(marked: re.Match[str]) -> str:
        if marked["case"] not in NAMES:
            raise ValueError(f"No case is named {marked['case']}. There are {', '.join(NAMES)}.")
        entries = results.read(folder, marked["case"])
        return f"{marked[1]}{section(marked['case'], entries)}\n{marked[3]}" if entries else marked[0]

    return MARKED.sub(replacement, page)


def write() -> None:
    for page in FOLDER.glob("*.md"):
        page.write_text(updated(page.read_text()))
    for name in NAMES:
        if (entries := results.read(results.FOLDER, name)) and hasattr(case := case_named(name), "plot"):
            case.plot(figures_of(entries), FOLDER)


def figures_of(entries: dict[str, Any]) -> dict[str, results.Figures]:
    return {title: entry["figures"] for title, entry in entries.items()}


def _described(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{library} {version}" for library, version in machine["versions"].items())
    processors = " and ".join(filter(None, [machine["gpu"], machine["cpu"]]))
    return f"{processors}, with {machine['threads']} threads, at commit `{machine['commit']}` ({versions})"
