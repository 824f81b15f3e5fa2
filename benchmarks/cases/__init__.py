"""One file for each question. To add a case, add a file here, and its markers to the manual.

A case's docstring is its help, and it defines:

- `MODELS`: the names that it runs by default.
- `measure(name, options, folder)`: yields a title and its figures, as JSON data. `folder` is empty scratch space.
- `report(results)`: Markdown, from the figures by title.
- If it needs them, `add_options(parser)`, `plot(results, folder)` to draw into the manual's folder, and
  `details(results)` for what a run prints and the manual leaves out.
"""

import pkgutil
from importlib import import_module
from types import ModuleType

NAMES = [module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__)]


def case_named(name: str) -> ModuleType:
    """A case is imported only when it is asked for, so that it alone needs its libraries."""
    return import_module(f"{__name__}.{name.replace('-', '_')}")
