"""Find the peers' installed libraries, and compile the workers."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def package_dir(name: str, *inner: str) -> Path:
    """A folder inside an installed package, found without importing it."""
    spec = importlib.util.find_spec(name)
    for location in (spec and spec.submodule_search_locations) or []:
        if (path := Path(location, *inner)).exists():
            return path
    sys.exit(f"no {Path(name, *inner)}: pip install -r {HERE / 'requirements.txt'}")


def library_path() -> str:
    folders = [
        ("torch", "lib"),
        ("nvidia", "cu13/lib"),
        ("librmm", "lib64"),
        ("rapids_logger", "lib64"),
    ]
    return ":".join(str(package_dir(*folder)) for folder in folders)


def build_rust(folder: Path) -> None:
    """Put vmpool's Rust worker and its shared C library in `folder`."""
    cargo = "cargo build --release -p vmpool-peer -p vmpool-capi"
    command = [*cargo.split(), "--message-format=json-render-diagnostics"]
    messages = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    for message in map(json.loads, messages.splitlines()):
        for path in map(Path, message.get("filenames", [])):
            if path.name in ("vmpool-peer", "libvmpool_c.so"):
                shutil.copy(path, folder)


def build(folder: Path) -> None:
    """Compile the workers into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    build_rust(folder)
    includes = [
        package_dir("librmm", "include/rapids"),
        package_dir("librmm", "include"),
        package_dir("rapids_logger", "include"),
        package_dir("torch", "include"),
        package_dir("nvidia", "cu13/include"),
    ]
    flags = ["-std=c++20", "-O3", "-DNDEBUG", "-Wall", "-Wextra", "-pthread", "-s"]
    flags += [f"-isystem{path}" for path in includes]
    flags += [f"-L{path}" for path in library_path().split(":")]
    ours = [f"-I{ROOT}/capi/include", f"-L{folder}", "-lvmpool_c", "-Wl,-rpath,$ORIGIN"]
    for name, libraries in {
        "async": [],
        "torch": ["-lc10_cuda", "-lc10", "-l:libcudart.so.13"],
        "rmm": ["-lrmm", "-lrapids_logger", "-l:libcudart.so.13"],
        "vmpool_c": ours,
        "vmpool_resource": ours,
    }.items():
        files = [str(HERE / f"{name}.cpp"), "-o", str(folder / name)]
        subprocess.run(
            [os.environ.get("CXX", "g++"), *flags, *files, *libraries, "-ldl"], check=True
        )
