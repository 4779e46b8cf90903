"""The two launchers and what children inherit, with stand-ins for the frameworks."""

import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import vmpool

MIB = 2**20
COMMAND = str(Path(sysconfig.get_path("scripts"), "vmpool"))

CUPY = """
import sys, cupy_stand_in
sys.modules[__name__] = cupy_stand_in.Cupy()
"""

TORCH = """
import os, sys, vmpool
cuda = None
pools = []
def prepare():
    if "REFUSAL" in os.environ:
        raise vmpool.Error(os.environ["REFUSAL"])
    if "NO_GPU" in os.environ:
        raise vmpool._framework.NoGpuError
def attach(given):
    pools[:] = given
def after_fork():
    pass
def limit():
    return pools[0].stats().limit_bytes if pools else "native"
def trace(device=0):
    name = os.path.basename(vmpool._installation.installation.settings.trace_path(device)).decode()
    return name.replace(str(os.getpid()), "N")
load = vmpool._installation.load_framework
vmpool._api.load_framework = vmpool._installation.load_framework = (
    lambda name: sys.modules[name] if name == "torch" else load(name)
)
"""

FAMILY = """
import multiprocessing, subprocess, sys, vmpool
how, where = sys.argv[1:]
def show():
    import torch
    print(torch.limit(), torch.trace(), flush=True)
def install():
    import torch
    vmpool.install("torch", limit=4 << 20, trace="{device}.trace")
class Tensor:
    def __reduce__(self):
        return show, ()
if where == "top" or (where == "main" and __name__ == "__main__"):
    install()
if __name__ == "__main__":
    show()
    if how == "subprocess":
        subprocess.run([sys.executable, __file__, "none", where])
    elif how != "none":
        target, args = (show, ()) if how == "fork" else (id, (Tensor(),))
        child = multiprocessing.get_context(how).Process(target=target, args=args)
        child.start()
        child.join()
"""


@pytest.fixture
def python(tmp_path, tmp_path_factory):
    """Runs Python in a folder that has the stand-ins, and `source` as job.py."""
    programs = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    cache = str(tmp_path_factory.getbasetemp() / "cache")
    (tmp_path / "cupy.py").write_text(CUPY)
    (tmp_path / "torch.py").write_text(TORCH)

    def run(*arguments, source="", stdin="", start=(sys.executable,), **variables):
        (tmp_path / "job.py").write_text(source)
        path = [str(tmp_path), str(Path(__file__).parent)]
        result = subprocess.run(
            [*start, *arguments],
            cwd=tmp_path,
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(path), "XDG_CACHE_HOME": cache}
            | programs
            | variables,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=120,
        )
        return result.returncode, result.stdout, result.stderr

    return run


@pytest.mark.parametrize(
    "program", [["job.py"], ["-m", "job"], ["--", "job.py"], ["-c", "import job"]]
)
def test_a_program_sees_what_it_would_without_the_launcher(python, program):
    source = """
import sys
print(__name__, __file__, sys.argv, sys.path, sys.flags, input(), "vmpool" in sys.modules)
sys.exit(7)
"""
    program = [*program, "--limit", "-m", "--", "", "--help", "-h", "--co"]
    plain = python("-B", *program, source=source, stdin="line")
    assert plain[0] == 7
    for launcher in (["-B", "-m", "vmpool"], ["-Bmvmpool"], ["-Bm", "vmpool", "--compact"]):
        assert python(*launcher, *program, source=source, stdin="line") == plain


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_the_program_as_it_would(python, number):
    source = f"from signal import *; signal(SIGINT, default_int_handler); raise_signal({number})"
    plain = python("job.py", source=source)
    assert plain[0] == -number
    assert python("-m", "vmpool", "job.py", source=source) == plain


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["--limit", "lots", "job.py"], "a size such as 8GiB"),
        (["--trace", "missing/trace", "job.py"], "missing/trace: No such file"),
        (["--limt=1G", "job.py"], "unexpected argument '--limt'"),
        (["missing.py"], "can't open file"),
    ],
)
def test_bad_usage_is_named(python, arguments, message):
    code, _, errors = python("-m", "vmpool", *arguments)
    assert (code, message in errors) == (2, True)


def test_a_python_that_ignores_the_environment_is_refused(python):
    code, _, errors = python("-E", "-m", "vmpool", "job.py")
    assert (code, "-E, -I and -S" in errors) == (2, True)


def test_an_array_installs_what_cupy_has_put_off(python):
    source = """
import cupy, vmpool, vmpool._array
del cupy.cuda.streams[1:]  # One device.
vmpool._array.Vector = lambda pool, *_: print(pool.stats().limit_bytes)
vmpool.GrowableArray(1, "int8")
"""
    assert python("-m", "vmpool", "--limit=2M", "job.py", source=source) == (0, f"{2 * MIB}\n", "")


@pytest.mark.parametrize(
    ("launcher", "name"),
    [([sys.executable, "-m", "vmpool"], "a"), ([COMMAND, "run"], "a.python")],
)
def test_both_frameworks_get_the_settings(python, launcher, name):
    source = """
import importlib.util
importlib.util.find_spec("torch")
import cupy, torch, vmpool
print(torch.limit(), cupy.get_default_memory_pool().get_limit(), torch.trace(0), torch.trace(1))
print(*vars(vmpool._installation.installation.settings).values())
"""
    flags = ["--limit=2M", "--headroom=2K", "--max-chunk=6M", "--trace=a.trace", "--compact"]
    flags += ["--overflow=4M", "--share"]
    code, output, errors = python(*flags, "python", "job.py", source=source, start=launcher)
    assert (code, errors) == (0, "")
    assert output.startswith(
        f"{2 * MIB} {2 * MIB} {name}.trace {name}.device1.trace\n{2 * MIB} 2048 {6 * MIB} 0 "
    )
    assert output.endswith(f"/{name}.trace True {4 * MIB} True True False\n")


@pytest.mark.parametrize("how", ["spawn", "fork", "forkserver", "subprocess"])
def test_a_launched_program_s_child_has_it_before_its_arguments(python, how):
    launcher = ["-m", "vmpool", "--limit=4M", "--trace={device}.trace"]
    outcome = python(*launcher, "job.py", how, "nowhere", source=FAMILY)
    assert outcome == (0, f"{4 * MIB} 0.trace\n{4 * MIB} 0.pidN.trace\n", "")


@pytest.mark.parametrize("where", ["top", "main"])
@pytest.mark.parametrize("how", ["spawn", "fork", "forkserver"])
def test_so_does_the_child_of_a_program_that_installs_it(python, how, where):
    outcome = python("job.py", how, where, source=FAMILY)
    assert outcome == (0, f"{4 * MIB} 0.trace\n{4 * MIB} 0.pidN.trace\n", "")


@pytest.mark.parametrize(("own", "limit"), [("", 2 * MIB), (", limit=4 << 20", 4 * MIB)])
def test_a_program_s_own_settings_come_first(python, own, limit):
    source = f"import torch, vmpool; vmpool.install('torch'{own}); print(torch.limit())"
    assert python("-m", "vmpool", "--limit=2M", "job.py", source=source) == (0, f"{limit}\n", "")


@pytest.mark.parametrize(
    ("variables", "errors"),
    [
        ({"NO_GPU": "1"}, ""),
        ({"REFUSAL": "no compiler"}, "vmpool: torch keeps its own allocator: no compiler\n"),
    ],
)
def test_a_program_runs_on_if_vmpool_cannot_be_installed(python, variables, errors):
    outcome = python(
        "-m", "vmpool", "job.py", source="import torch; print(torch.limit())", **variables
    )
    assert outcome == (0, "native\n", errors)


@pytest.mark.parametrize("start", [["-m", "vmpool"], []])
def test_cupy_keeps_its_pool_if_two_cards_have_no_link(python, start):
    source = f"""
import cupy
cupy.cuda.peers.remove((1, 0))
{"" if start else "import vmpool; vmpool.install('cupy')"}
print(cupy.ones(1), cupy.ones(1), sep="; ")
"""
    code, output, errors = python(*start, "job.py", source=source)
    assert (code, output) == (0, "CuPy's own memory; CuPy's own memory\n")
    assert errors.count("cupy keeps its own allocator: device 1 cannot reach device 0") == 1


@pytest.mark.parametrize("imports", ["torch, {}", "{}, torch"])
def test_vllm_s_own_all_reduce_is_turned_off(python, tmp_path, imports):
    name = "vllm.distributed.device_communicators.custom_all_reduce"
    module = tmp_path / f"{name.replace('.', '/')}.py"
    module.parent.mkdir(parents=True)
    module.write_text("custom_ar = True")
    source = f"import {imports.format(name)}; print({name}.custom_ar)"
    assert python("-m", "vmpool", "job.py", source=source) == (0, "False\n", "")


def test_the_user_s_sitecustomize_still_runs_once(python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customized')")
    nested = ["-m", "vmpool", "-m", "vmpool", "job.py"]
    assert python(*nested, PYTHONUNBUFFERED="1") == (0, "customized\n" * 3, "")


def test_a_child_in_an_environment_with_no_vmpool_is_unharmed(python, tmp_path):
    (tmp_path / "torch.py").write_text("print('imported')")
    source = """
import subprocess, venv
venv.create("bare")
subprocess.run(["bare/bin/python", "-c", "import torch"], check=True)
"""
    assert python("-m", "vmpool", "job.py", source=source) == (0, "imported\n", "")


def test_a_command_such_as_torchrun_is_found_unless_a_script_has_its_name(python, tmp_path):
    (tmp_path / "bin").mkdir()
    command = tmp_path / "bin/torchrun"
    command.write_text(f"#!{sys.executable}\nimport sys, torch; print(torch.limit(), sys.argv[1:])")
    command.chmod(0o755)
    arguments = ["-m", "vmpool", "--limit=2M", "torchrun", "--limit", "x"]
    path = str(command.parent)
    assert python(*arguments, PATH=path) == (0, f"{2 * MIB} ['--limit', 'x']\n", "")
    (tmp_path / "torchrun").mkdir()
    assert python(*arguments, PATH=path) == (0, f"{2 * MIB} ['--limit', 'x']\n", "")
    (tmp_path / "torchrun").rmdir()
    (tmp_path / "torchrun").write_text("print('script')")
    assert python(*arguments, PATH=path) == (0, "script\n", "")


def test_the_package_and_both_launchers_give_one_version(python):
    expected = (0, f"vmpool {vmpool.__version__}\n", "")
    assert python("-m", "vmpool", "--version") == expected
    assert python("run", "--version", start=[COMMAND]) == expected


@pytest.mark.parametrize("way_out", [["-u", "VMPOOL_RUN"], ["NV_SANITIZER_INJECTION_PORT_BASE=1"]])
def test_a_framework_keeps_its_allocator_where_the_rest_is_left_to_the_driver(python, way_out):
    source = "import torch; print(torch.limit())"
    outcome = python("run", "env", *way_out, "python", "job.py", source=source, start=[COMMAND])
    assert outcome == (0, "native\n", "")


def test_the_launcher_leaves_the_pool_of_an_outer_run_in_place(python):
    source = "import os; print(*(it for it in sorted(os.environ) if 'VMPOOL_RUN_' in it))"
    inner = ["-m", "vmpool", "job.py"]
    assert python(*inner, source=source)[1] == "VMPOOL_RUN_NO_POOL\n"
    outer = [COMMAND, "run", "--limit=2M", "python"]
    assert python(*inner, source=source, start=outer)[1] == "VMPOOL_RUN_LIMIT\n"
