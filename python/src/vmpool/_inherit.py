"""Installs vmpool in a process that did not ask for it: a launched program, or a child."""

import atexit
import contextlib
import dataclasses
import functools
import json
import multiprocessing
import os
import sys
from collections.abc import Sequence

from ._extension import Error
from ._framework import NoGpuError
from ._installation import installation, say_left_alone
from ._pool import Stats
from ._settings import Settings
from ._startup._vmpool_import_hook import when_imported

# The command writes it: see cli/src/run/flags.rs.
_VARIABLE = "VMPOOL_LAUNCH"


def from_launcher(name: str) -> None:
    """Runs when the framework `name` has been imported."""
    # compute-sanitizer cannot check mapped memory. The preloaded library tells the user.
    is_sanitized = any(variable.startswith("NV_SANITIZER_INJECTION_") for variable in os.environ)
    if not is_sanitized and take_launcher_settings():
        _install_under(name)


def take_launcher_settings() -> bool:
    """Inherits the launcher's settings, and says whether there were any."""
    if not (text := os.environ.get(_VARIABLE)):
        return False
    try:
        launch = json.loads(text)
        settings = Settings(**launch["settings"] | {"is_child": launch["process"] != os.getpid()})
    except (ValueError, TypeError, KeyError) as error:
        print(f"vmpool: ignoring {_VARIABLE}, which is malformed: {error!r}", file=sys.stderr)
        return False
    if launch.get("is_run") and "VMPOOL_RUN" not in os.environ:
        return False  # The user has taken this process out of `vmpool run`.
    if launch.get("report"):
        _report_at_exit()
    installation.inherit_settings(settings)
    return True


@functools.cache
def _report_at_exit() -> None:
    def report() -> None:
        for device, pool in enumerate(installation.pools):
            with contextlib.suppress(Error):  # A forked child has no figures of its own.
                if not pool.is_untouched():
                    sys.stderr.write(_report(device, pool.stats(peek=True)))

    atexit.register(report)


def _report(device: int, stats: Stats) -> str:
    def both(live: int, held: int) -> str:
        return f"{live / 2**20:.2f} MiB live, {held / 2**20:.2f} MiB held"

    return (
        f"vmpool: process {os.getpid()}, device {device}, {' and '.join(installation.frameworks)}\n"
        f"  peak         {both(stats.peak_live_bytes, stats.peak_held_bytes)}\n"
        f"  at the end   {both(stats.live_bytes, stats.held_bytes)}\n"
    )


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
