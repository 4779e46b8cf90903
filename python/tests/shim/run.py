"""Runs the cases of cases.cpp, with real c10 and the imitation driver. `.ci/shim` calls it.

Arguments: PyTorch's folder, the folder of CUDA's headers, the shim, and the imitation driver.
"""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from vmpool import _extension, _shim
from vmpool._installation import MAX_DEVICES
from vmpool._pool import Pool
from vmpool._settings import Settings

HERE = Path(__file__).parent


def build(torch, headers, driver, folder):
    shutil.copy(driver, folder / "libcuda.so.1")
    command = [
        "c++",
        "-std=c++20",
        "-shared",
        "-fPIC",
        "-Wall",
        "-Werror",
        "-o",
        folder / "cases.so",
    ]
    command += ["-isystem", torch / "include", "-isystem", headers]
    command += [
        "-I",
        Path(_shim.__file__).with_name("shim"),
        HERE / "cases.cpp",
        HERE / "runtime.cpp",
    ]
    command += [torch / "lib/libc10_cuda.so", torch / "lib/libc10.so", _extension.__file__]
    subprocess.run(
        [*command, f"-L{folder}", "-l:libcuda.so.1", f"-Wl,-rpath,{folder}:{torch}/lib"], check=True
    )
    return folder / "cases.so"


def run(name, library, shim_path):
    os.environ["IMITATION_DEVICES"] = "2"
    cases, shim = ctypes.CDLL(library, ctypes.RTLD_GLOBAL), _shim.load(shim_path)
    settings = Settings(limit=2**30, overflow=2**30 if "overflow" in name else 0)
    pools = [Pool(device, settings) for device in range(MAX_DEVICES)]
    handles = (ctypes.c_void_p * len(pools))(*(pool.handle for pool in pools))
    shim.vmpool_torch_attach(handles, ctypes.c_size_t(len(pools)))
    variables = {"shim": shim._handle, "first_pool": pools[0].handle}
    if "view" in name:
        array = _extension.RawVector(pools[0], 2**20, None)
        array.resize(1)
        capsule = array.capsule((2, 0), (0, 8), [1], False)
        tensor = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )(capsule, b"dltensor")
        variables["array_view"] = ctypes.c_void_p.from_address(tensor).value
    for variable, value in variables.items():
        ctypes.c_void_p.in_dll(cases, variable).value = value
    cases[name]()


def passes(name, library, shim):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            run(name, library, shim)
            os._exit(0)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)
    has_passed = os.waitpid(child, 0)[1] == 0
    print("ok    " if has_passed else "FAILED", name, flush=True)
    return has_passed


if __name__ == "__main__":
    torch, headers, shim, driver = (Path(it).resolve() for it in sys.argv[1:])
    names = re.findall(r"^CASE\((\w+)\)", (HERE / "cases.cpp").read_text(), re.M)
    with tempfile.TemporaryDirectory() as folder:
        library = build(torch, headers, driver, Path(folder))
        outcomes = [passes(name, library, shim) for name in names]
    sys.exit(not (outcomes and all(outcomes)))
