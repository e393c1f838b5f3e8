"""Starts the command line, even from a folder that has a `jobs.py` or an `actors/` of its own.

`ray job submit` and `python -m` put the working directory ahead of what is installed.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


class _OurOtherPackages:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_ours = name in ("actors", "bounds", "jobs")
        return PathFinder.find_spec(name, [str(Path(__file__).parent.parent)]) if is_ours else None


def main() -> None:
    sys.meta_path.insert(0, _OurOtherPackages())
    importlib.import_module("jobs.cli").main()


if __name__ == "__main__":
    main()
