"""Calls a function once a module has been imported.

`sitecustomize` imports this file by itself, without the package, and perhaps in an older Python.
"""

import sys

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def when_imported(names: "Iterable[str]", notify: "Callable[[str], None]") -> None:
    """Calls `notify` with each of `names`, as soon as that module has been imported."""
    for name in names:
        if name in sys.modules:
            notify(name)
        else:
            sys.meta_path.insert(0, _Watcher(name, notify))


class _Watcher:
    def __init__(self, name: str, notify: "Callable[[str], None]") -> None:
        self._name, self._notify = name, notify

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (it.find_spec(name, path, target) for it in later if hasattr(it, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        loader, run = spec.loader, spec.loader.exec_module

        def run_and_notify(module: "ModuleType") -> None:
            if module.__name__ != name:  # One loader may serve a whole archive.
                return run(module)
            vars(loader).pop("exec_module", None)
            run(module)
            self._notify(name)

        vars(loader)["exec_module"] = run_and_notify
        return spec
