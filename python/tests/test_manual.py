"""The manual's examples, on the host backend and with stand-ins for the frameworks."""

import dataclasses
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import vmpool
from dlpack_consumer import OnCpu
from vmpool import _installation
from vmpool._pool import Pool
from vmpool._settings import Settings

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
COVERED = set()
"""The pages whose Python examples a test takes."""


def examples(page, language):
    blocks = re.findall(rf"^ *```(?:{language})\b.*\n((?s:.*?))^ *```", page.read_text(), re.M)
    return [textwrap.dedent(block) for block in blocks]


def python_examples(page):
    return examples(page, "python3?|py|pycon")


def covers(name, *, separately=False):
    """Gives a test a page's Python examples as `code`: all in order, or one for each run."""
    COVERED.add(DOCS / name)
    blocks = python_examples(DOCS / name)
    assert blocks, f"{name} has no Python example"
    codes = blocks if separately else ["".join(blocks)]
    return pytest.mark.parametrize("code", codes, ids=range(len(codes)))


def launcher_lines(*names):
    blocks = [block for name in names for block in examples(DOCS / name, "sh")]
    return re.findall(r"^(?:python -m vmpool|vmpool run) .*", "".join(blocks), re.M)


@pytest.fixture
def run(monkeypatch):
    """Runs code with vmpool not yet installed, and returns its variables."""

    def on_host(device, settings):
        return Pool(0, dataclasses.replace(settings, host_card=2**30))

    def run(code, **variables):
        exec(code, variables)
        return variables

    monkeypatch.setattr(_installation, "Pool", on_host)
    monkeypatch.setattr(_installation.installation, "frameworks", {})
    monkeypatch.setattr(_installation.installation, "pools", [])
    monkeypatch.setattr(_installation.installation, "settings", Settings())
    return run


@pytest.fixture
def torch_hook(monkeypatch):
    """Lets `install("torch")` succeed with no PyTorch."""
    framework = SimpleNamespace(
        prepare=lambda: None, attach=id, current_device=lambda: 0, open_device=id
    )
    monkeypatch.setitem(sys.modules, "vmpool._torch", framework)


def test_every_page_with_a_python_example_has_a_test():
    pages = [*ROOT.glob("*.md"), *DOCS.rglob("*.md")]
    assert {page for page in pages if python_examples(page)} == COVERED


@covers("larger-batch.md", separately=True)
def test_the_page_on_larger_batches(code, run, torch_hook, capsys):
    if "install" not in code:
        vmpool.install("torch")
    run(code, vmpool=vmpool)
    run(code, vmpool=vmpool)  # The page says that a notebook may run its cell again.
    assert list(_installation.installation.frameworks) == ["torch"]
    assert _installation.installation.pool(None).may_overflow == ("overflow" in code)
    assert ("in use" in capsys.readouterr().out) == ("report" in code)


@covers("cupy.md")
def test_the_cupy_page(code, run, stand_in, capsys):
    pool = run(code)["pool"]
    assert capsys.readouterr().out == f"{8 * 2**20} {vmpool.stats().held_bytes}\n"
    assert pool.get_limit() == 2**29


@covers("python.md")
def test_the_python_page(code, run, torch_hook):
    numpy = pytest.importorskip("numpy", minversion="2.2.5")
    torch = SimpleNamespace(float16="float16", from_dlpack=lambda it: numpy.from_dlpack(OnCpu(it)))
    keys = run(code, torch=torch, new_keys=numpy.ones((3, 8, 128)))["keys"]
    assert (keys.shape, torch.from_dlpack(keys).min()) == ((3, 8, 128), 1)


@covers("share-a-card.md")
def test_the_page_on_sharing_a_card(code, run, installed, pools):
    run(code, load_model=lambda: pools[1].alloc(48 * 2**20, 0, None))
    assert [vmpool.is_asleep(tag=name) for name in ("draft", "large")] == [False, True]


@covers("out-of-memory.md")
def test_the_page_on_running_out_of_memory(code, run, installed, monkeypatch):
    """PyTorch is a mock here, so this does not check the names of its functions."""
    torch = mock.Mock()
    monkeypatch.setitem(sys.modules, "torch", torch)
    run(code, torch=torch, vmpool=vmpool, train=lambda: None)
    torch.cuda.memory._dump_snapshot.assert_called_once()


@pytest.mark.parametrize("line", launcher_lines("run.md", "larger-batch.md"))
def test_the_launchers_lines(line, tmp_path):
    scripts = ("train.py", "simulate.py", "package/module.py")
    for name in (*scripts, "solver", "torchrun", "jupyter", "vllm"):
        program = tmp_path / name
        program.parent.mkdir(exist_ok=True)
        program.write_text(f"#!{sys.executable}\nimport os; print('VMPOOL_LAUNCH' in os.environ)")
        program.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PATH": path}
    command = [sys.executable if it == "python" else it for it in shlex.split(line, comments=True)]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=60)
    assert output == "True\n"
