"""The process's state: its pools, their settings, and the frameworks that allocate from them."""

import atexit
import contextlib
import dataclasses
import importlib
import os
import sys
import threading
from typing import cast

from . import _libraries, _put_off
from ._extension import Error, complete_trims
from ._framework import Framework
from ._pool import Pool
from ._settings import Settings

# As many as PyTorch can number. A program may choose its devices until CUDA starts, and a pool
# costs next to nothing before its first allocation. So each number gets one.
MAX_DEVICES = 128


def load_framework(name: str) -> Framework:
    try:
        return cast(Framework, importlib.import_module(f"._{name}", __package__))
    except ImportError as error:
        raise Error(f"cannot install vmpool under {name}: {error}") from error


def say_left_alone(name: str, reason: object) -> None:
    print(f"vmpool: {name} keeps its own allocator: {reason}", file=sys.stderr)


class Installation:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        """Held to change the other attributes."""
        self.frameworks: dict[str, Framework] = {}
        self.left_alone: dict[str, Framework] = {}
        """Those that were named, but must keep their own allocator."""
        self.pools: list[Pool] = []
        """In device order."""
        self.settings = Settings()

    def install(self, frameworks: dict[str, Framework], settings: Settings) -> None:
        """Adds `frameworks` at the program's own request, whose settings replace inherited ones."""
        with self.lock:
            present = self.settings
            if settings == Settings() and (self.pools or present.is_inherited):
                settings = present
            elif _is_rerunning_main() or (present.is_child and settings.trace == present.trace):
                settings = dataclasses.replace(settings, is_child=True)
            if not self.pools or settings == present:
                self._add(frameworks, settings)
            elif present.is_inherited and self._is_untouched():
                self._add(frameworks, settings, replace_pools=True)
            else:
                raise Error("vmpool is already installed with other settings")

    def inherit_settings(self, settings: Settings) -> None:
        """Takes the launcher's or a parent's settings, unless this process has some."""
        with self.lock:
            if not self.pools and not self.settings.is_inherited:
                self.settings = dataclasses.replace(settings, is_inherited=True)

    def install_inherited(self, name: str) -> None:
        """Adds a framework with the settings that this process has."""
        framework = load_framework(name)
        with self.lock:
            self._add({name: framework}, self.settings)

    def pool(self, device: int | None) -> Pool:
        """The pool of `device`, by default the current one."""
        framework = next(iter((self.frameworks | self.left_alone).values()), None)
        if framework is None:
            raise Error("there is no pool yet: call vmpool.install first")
        if device is None:
            device = framework.current_device()
        elif isinstance(device, str):
            raise TypeError(f"device must be a number, not {device!r}: name a tag with tag=")
        elif device not in range(count := framework.device_count()):
            raise ValueError(f"there is no device {device}: the last is {count - 1}")
        return self.pools[device]

    def open_device(self, device: int | None) -> tuple[int, Pool]:
        """The number and the pool of `device`, by default the current one, ready for an array."""
        if lazy := sys.modules.get(f"{__package__}._cupy.lazy"):
            lazy.install_now()
        pool = self.pool(device)
        device = self.pools.index(pool)
        for framework in list(self.frameworks.values()):
            framework.open_device(device)
        return device, pool

    def under_tag(self) -> contextlib.AbstractContextManager[object]:
        """What the frameworks need for as long as this thread has a tag."""
        if "torch" not in self.frameworks:
            return contextlib.nullcontext()
        from . import _torch

        return _torch.under_tag()

    def make_room(self, device: int) -> None:
        for framework in list(self.frameworks.values()):
            framework.make_room(device)

    def flush_traces(self) -> None:
        for pool in self.pools:
            pool.flush_trace()

    def after_fork(self) -> None:
        """Runs in a forked child. That may use the GPU if its parent has not yet, and then needs
        pools that write traces of their own."""
        self.lock = threading.Lock()  # Another thread may have held it.
        self.settings = dataclasses.replace(self.settings, is_child=True)
        atexit.unregister(self.flush_traces)
        for framework in self.frameworks.values():
            framework.after_fork()
        if self.pools and self.settings.trace and self._is_untouched():
            with contextlib.suppress(Error, ValueError):  # The parent has started the driver.
                self._add({}, self.settings, replace_pools=True)

    def _is_untouched(self) -> bool:
        return all(pool.is_untouched() for pool in self.pools)

    def _add(
        self, frameworks: dict[str, Framework], settings: Settings, *, replace_pools: bool = False
    ) -> None:
        """With `replace_pools`, all frameworks move to new pools. The old must be untouched."""
        if replace_pools:
            added = self.frameworks | frameworks
        else:
            added = {name: it for name, it in frameworks.items() if name not in self.frameworks}
        objections = {
            name: it.prepare() for name, it in added.items() if name not in self.left_alone
        }
        if replace_pools or not self.pools:
            settings.check_trace()
            self.pools = [Pool(device, settings) for device in range(MAX_DEVICES)]
            self.settings = settings
        for name, objection in objections.items():
            if objection and name not in self.frameworks:
                say_left_alone(name, objection)
                self.left_alone[name] = added[name]
            else:
                added[name].attach(self.pools)
                self.frameworks[name] = added[name]
                _libraries.adapt()
                _put_off.watch_process()
        if len(self.frameworks) > 1:
            for pool in self.pools:
                pool.share()


def _is_rerunning_main() -> bool:
    """Whether this is a spawned child that is still importing its parent's modules."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and hasattr(multiprocessing.current_process(), "_inheriting")


installation = Installation()
atexit.register(installation.flush_traces)
# The package's only fork handler. A child must find that the trims which were put off are done.
os.register_at_fork(before=complete_trims, after_in_child=installation.after_fork)
