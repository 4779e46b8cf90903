"""Installs vmpool in a process that did not ask for it: a launched program, or a child."""

import dataclasses
import json
import multiprocessing
import os
import sys
from collections.abc import Sequence

from ._framework import NoGpuError
from ._installation import installation, say_left_alone
from ._settings import Settings
from ._startup._vmpool_import_hook import when_imported

_VARIABLE = "VMPOOL_LAUNCH"


def environment(settings: Settings) -> dict[str, str]:
    """The variables with which this process's next program, and all under it, get `settings`."""
    folder = os.path.join(os.path.dirname(__file__), "_startup")
    return {
        _VARIABLE: json.dumps({"process": os.getpid(), "settings": dataclasses.asdict(settings)}),
        "PYTHONPATH": os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")])),
    }


def from_launcher(name: str) -> None:
    """Runs when the framework `name` has been imported."""
    if take_launcher_settings():
        _install_under(name)


def take_launcher_settings() -> bool:
    """Inherits the settings of `python -m vmpool`, and says whether there were any."""
    if not (text := os.environ.get(_VARIABLE)):
        return False
    try:
        launch = json.loads(text)
        settings = Settings(**launch["settings"] | {"is_child": launch["process"] != os.getpid()})
    except (ValueError, TypeError, KeyError) as error:
        print(f"vmpool: ignoring {_VARIABLE}, which is malformed: {error!r}", file=sys.stderr)
        return False
    installation.inherit_settings(settings)
    return True


@dataclasses.dataclass
class _InstallWhenUnpickled:
    frameworks: Sequence[str]
    settings: Settings

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        installation.inherit_settings(dataclasses.replace(self.settings, is_child=True))
        when_imported(self.frameworks, _install_under)


def pass_to_children() -> None:
    """Passes the installation on to the children that `multiprocessing` starts."""
    # Each new Process copies this table, and its child unpickles it before the target's arguments.
    table = vars(multiprocessing.current_process())["_config"]
    with installation.lock:
        inherited = table["vmpool"].frameworks if "vmpool" in table else []
        frameworks = sorted({*inherited, *installation.frameworks, *installation.left_alone})
        table["vmpool"] = _InstallWhenUnpickled(frameworks, installation.settings)


def _install_under(name: str) -> None:
    if f"{__package__}._{name}" in sys.modules:
        return  # `install` has come first, or is what imports the framework.
    if not hasattr(sys.modules[name], "cuda"):
        return  # It only has the framework's name.
    if name == "cupy":
        from ._cupy.lazy import install_at_first_use

        install_at_first_use(lambda: _try_install(name))
    else:
        _try_install(name)


def _try_install(name: str) -> bool:
    """A program that works without vmpool must not fail in an import."""
    try:
        installation.install_inherited(name)
    except NoGpuError:
        pass
    except Exception as error:
        say_left_alone(name, error)
    return name in installation.frameworks
