"""Builds the extension module and the command with cargo, for the wheel."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

WORKSPACE = Path(__file__).resolve().parent.parent


class CargoHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sysconfig.get_config_var("Py_GIL_DISABLED"):
            build_data["infer_tag"] = True  # A free-threaded Python lacks the stable ABI.
        else:
            build_data["tag"] = f"cp310-abi3-{sysconfig.get_platform().replace('-', '_')}"
        build_data["pure_python"] = False
        built = build("vmpool-python", "vmpool-cli")
        build_data["shared_scripts"] = {built["vmpool"]: "vmpool"}
        build_data["force_include"] = {
            built["libvmpool_python.so"]: "vmpool/_extension.so",
            # For `python -m vmpool`, which cannot know where an installer has put the scripts.
            built["vmpool"]: "vmpool/_command",
            str(WORKSPACE / "capi/include/vmpool.h"): "vmpool/shim/vmpool.h",
        }
        build_data["extra_metadata"] = {
            str(path): path.name for path in WORKSPACE.glob("LICENSE-*")
        }


def build(*packages: str) -> dict[str, str]:
    """Returns the path of each product by its name, wherever cargo is set to put them."""
    command = ["cargo", "build", "--release", *(f"--package={name}" for name in packages)]
    command += ["--message-format", "json-render-diagnostics"]
    environment = os.environ | {"PYO3_PYTHON": os.path.realpath(sys.executable)}
    output = subprocess.check_output(command, cwd=WORKSPACE, env=environment, text=True)
    files = (name for line in output.splitlines() for name in json.loads(line).get("filenames", []))
    return {Path(name).name: name for name in files}
