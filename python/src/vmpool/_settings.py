"""The settings that `install` takes: checked once, then shared by every device's pool."""

import dataclasses
import operator
import os
from pathlib import Path

from ._extension import parse_size


@dataclasses.dataclass(frozen=True)
class Settings:
    """Sizes are in bytes, and zero leaves the library's default."""

    limit: int = 0
    headroom: int = 0
    max_chunk: int = 0
    host_card: int = 0
    trace: str | None = None
    compact: bool = False
    overflow: int = 0
    share: bool = False
    is_inherited: bool = dataclasses.field(default=False, compare=False)
    """They come from the launcher or a parent, and not from the process's own call."""
    is_child: bool = dataclasses.field(default=False, compare=False)
    """Another process has the same `trace`."""

    @classmethod
    def parse(
        cls,
        *,
        limit: int | str | None,
        headroom: int | str | None,
        max_chunk: int | str | None,
        trace: str | os.PathLike[str] | None,
        compact: bool,
        overflow: int | str | None,
        share: bool,
    ) -> "Settings":
        return cls(
            limit=_size("limit", limit),
            headroom=_size("headroom", headroom, least=0),
            max_chunk=_size("max_chunk", max_chunk),
            trace=None if trace is None else os.path.abspath(trace),
            compact=_switch("compact", compact),
            overflow=_size("overflow", overflow, least=0),
            share=_switch("share", share),
        )

    def trace_path(self, device: int) -> bytes | None:
        """Where this process records the trace of `device`."""
        if self.trace is None:
            return None
        path = self.trace.replace("{device}", str(device))
        stem, suffix = os.path.splitext(path.replace("{rank}", os.environ.get("RANK", "0")))
        if self.is_child:
            # Ranks on several machines may share both the folder and a process ID.
            if "RANK" in os.environ and "{rank}" not in self.trace:
                stem += f".rank{os.environ['RANK']}"
            stem += f".pid{os.getpid()}"
        if device and "{device}" not in self.trace:
            stem += f".device{device}"
        return os.fsencode(stem + suffix)

    def check_trace(self) -> None:
        """Refuses now what would otherwise fail, or overwrite a trace, at the first allocation."""
        if self.trace is None:
            return
        has_peers = os.environ.get("WORLD_SIZE", "1") != "1"
        if has_peers and "{rank}" not in self.trace and not self.is_child:
            raise ValueError("trace must contain {rank}, since there are several ranks")
        path = Path(os.fsdecode(self.trace_path(0) or b""))
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise ValueError(f"trace must name a file in a writable folder, not {path}")


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def _size(name: str, size: int | str | None, *, least: int = 1) -> int:
    """Reads the argument `name`: bytes, a form such as "8GiB", or None for the default."""
    if size is None:
        return 0
    if isinstance(size, str):
        try:
            value = parse_size(size)
        except ValueError as error:
            raise ValueError(f"{name} must be a size, not {size!r}: {error}") from None
    elif isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f'{name} must be whole bytes or a size such as "8GiB", not {size!r}')
    else:
        value = operator.index(size)
    if not least <= value < 2**63:
        raise ValueError(f"{name} must be at least {least} and under 2**63 bytes, not {size!r}")
    return value
