"""Compiles the C++ shim against the installed PyTorch, once, and caches the result."""

import ctypes
import fcntl
import hashlib
import os
import re
import shlex
import stat
import subprocess
import sys
from pathlib import Path

from . import _extension
from ._extension import Error

_SOURCES = Path(__file__).with_name("shim")
# The compiled module exports vmpool's C interface, which the shim calls.
_LIBRARY = _extension.__file__

# The shim implements a C++ interface that changes with each release. A newer one is tried.
OLDEST, NEWEST = (2, 8), (2, 16)


def build(torch: Path, version: str, *, cxx11_abi: bool) -> Path:
    """Returns the shim for the PyTorch package in the folder `torch`."""
    major, minor = map(int, re.findall(r"\d+", version)[:2])
    if (major, minor) < OLDEST:
        raise Error(f"vmpool needs PyTorch {_name(OLDEST)} or later, not {major}.{minor}")
    # A cached shim is found with no compiler or headers at hand, so neither is in its name.
    digest = hashlib.sha256(os.fsencode(f"{torch} {version} {_LIBRARY}"))
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    try:
        shim = _cache_in(home) / f"torch-{digest.hexdigest()[:16]}.so"
        if _is_ready(shim):
            return shim
        # Ranks start together: one compiles while the others wait.
        with shim.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_ready(shim):
                partial = shim.with_suffix(f".{os.getpid()}.partial")
                _compile(torch, (major, minor), partial, cxx11_abi)
                partial.chmod(0o755)
                partial.replace(shim)
    except OSError as error:
        raise Error(
            f"cannot keep the PyTorch shim in {home}: {error}. "
            "Set XDG_CACHE_HOME to a writable folder of your own."
        ) from error
    return shim


def load(shim: Path) -> ctypes.CDLL:
    """Loads the very file that it has checked, even if others can move the folders above it."""
    try:
        descriptor = os.open(shim, os.O_RDONLY)  # It stays open, since it may name the library.
        if not _is_protected(os.fstat(descriptor)):
            raise PermissionError(f"others may write to {shim}")
        if not all(_is_protected(folder.lstat()) for folder in shim.parents):
            shim = Path("/proc/self/fd").resolve() / str(descriptor)
        return ctypes.CDLL(str(shim))
    except OSError as error:
        raise Error(f"cannot load the PyTorch shim: {error}") from error


def _cache_in(home: Path) -> Path:
    """A folder that no other user may write to. The usual one may be another user's."""
    for name in ("vmpool", f"vmpool-{os.geteuid()}"):
        folder = home / name
        folder.mkdir(0o755, parents=True, exist_ok=True)
        status = folder.lstat()
        if status.st_uid == os.geteuid() and not _is_protected(status) and not folder.is_symlink():
            folder.chmod(0o755)
        if _is_protected(folder.stat()):
            return folder.resolve()
    raise PermissionError("others may write to its folder")


def _is_ready(shim: Path) -> bool:
    return shim.exists() and _is_protected(shim.lstat())


def _is_protected(status: os.stat_result) -> bool:
    """Whether only this user and root may write to it. A link never is."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _name(release: tuple[int, int]) -> str:
    return f"{release[0]}.{release[1]}"


def _compile(torch: Path, release: tuple[int, int], output: Path, cxx11_abi: bool) -> None:
    standard = 20 if release >= (2, 14) else 17
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [
        *compiler,
        *(f"-std=c++{standard}", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall"),
        *("-fno-plt", "-DNDEBUG"),
        f"-DTORCH_MINOR={min(release, NEWEST)[1]}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(cxx11_abi)}",
        *("-isystem", str(torch / "include"), "-isystem", str(_cuda_headers(torch.parent))),
        *(str(_SOURCES / "allocator.cpp"), "-o", str(output)),
        # The CUDA runtime is left out: the shim finds PyTorch's own through libc10_cuda.
        *(_LIBRARY, str(torch / "lib/libc10_cuda.so"), str(torch / "lib/libc10.so")),
    ]
    print("vmpool: compiling the PyTorch shim (first use only)", file=sys.stderr)
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise Error(
            f"the PyTorch shim needs a C++{standard} compiler, and {compiler[0]} did not start: "
            f"{error.strerror}. Install g++, or name a compiler in CXX."
        ) from error
    if result.returncode:
        too_new = f" for {_name(release)}: this vmpool knows releases up to {_name(NEWEST)}"
        raise Error(
            f"cannot compile the PyTorch shim{too_new if release > NEWEST else ''}:\n"
            f"{shlex.join(command)}\n{result.stderr}"
        )


def _cuda_headers(packages: Path) -> Path:
    """Finds a full set of runtime headers. Triton, which PyTorch depends on, carries one."""
    folders = [Path(root, "include") for root in [os.environ.get("CUDA_HOME")] if root]
    folders += [packages / "triton/backends/nvidia/include", Path("/usr/local/cuda/include")]
    folders += [Path("/usr/include")]
    for folder in folders:
        if all((folder / name).exists() for name in ("cuda_runtime.h", "crt/host_defines.h")):
            return folder
    raise Error(
        "the PyTorch shim needs CUDA's headers, and they are in none of "
        f"{', '.join(map(str, folders))}. Install triton, or name a CUDA toolkit in CUDA_HOME."
    )
