"""Runs one case and keeps its figures, or with `docs` makes the manual's tables and plots from all that are kept.

`python -m benchmarks CASE --help` gives a case's question and its options.
"""

import argparse
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks import manual, no_bfloat16, results
from benchmarks.cases import NAMES, case_named
from benchmarks.processes import quieten


def run(name: str, arguments: list[str]) -> list[str]:
    """Gives the models that failed. The others still run, since a run is long."""
    quieten()  # transformers reads its settings when a case imports it.
    case = case_named(name)
    parser = argparse.ArgumentParser(f"python -m benchmarks {name}", description=case.__doc__)
    parser.add_argument("--models", nargs="+", default=case.MODELS, help=f"by default {' '.join(case.MODELS[:8])}")
    parser.add_argument("--results", type=Path, default=results.FOLDER, help="the folder for the figures")
    parser.add_argument("--hide-bfloat16", action="store_true", help="as on a CPU without that arithmetic")
    if hasattr(case, "add_options"):
        case.add_options(parser)
    options = parser.parse_args(arguments)
    if options.hide_bfloat16 and not no_bfloat16.is_hidden():
        sys.exit(no_bfloat16.run_again())
    machine, measured, failed = results.this_machine(), {}, []
    for model in options.models:
        try:
            with tempfile.TemporaryDirectory() as folder:
                for title, figures in case.measure(model, options, Path(folder)):
                    measured[title] = results.keep(options.results, name, title, figures, machine)
                    print(f"Measured {title}.", file=sys.stderr, flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(model)
    if measured:
        print(manual.section(name, measured))
        if hasattr(case, "details"):
            print(f"\n{case.details(manual.figures_of(measured))}")
    return failed


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("case", choices=[*NAMES, "docs"])
    if (name := parser.parse_args(sys.argv[1:2]).case) == "docs":
        manual.write()
    elif failed := run(name, sys.argv[2:]):
        sys.exit(f"{name} failed on {', '.join(failed)}.")


if __name__ == "__main__":
    main()
