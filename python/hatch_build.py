"""Builds the C library with cargo and puts it in the wheel, with its header."""

import json
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

WORKSPACE = Path(__file__).resolve().parent.parent


class CargoHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        platform = sysconfig.get_platform().replace("-", "_")
        build_data["tag"] = f"py3-none-{platform}"
        build_data["pure_python"] = False
        build_data["force_include"] = {
            build_library(): "vmpool/libvmpool_c.so",
            str(WORKSPACE / "capi/include/vmpool.h"): "vmpool/shim/vmpool.h",
        }
        build_data["extra_metadata"] = {
            str(path): path.name for path in WORKSPACE.glob("LICENSE-*")
        }


def build_library() -> str:
    """Returns the shared library's path, wherever cargo is set to put it."""
    command = ["cargo", "build", "--release", "--package", "vmpool-capi"]
    command += ["--message-format", "json-render-diagnostics"]
    output = subprocess.check_output(command, cwd=WORKSPACE, text=True)
    files = (name for line in output.splitlines() for name in json.loads(line).get("filenames", []))
    return next(str(name) for name in files if name.endswith("libvmpool_c.so"))
