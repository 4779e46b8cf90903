"""The manual's examples, on the host backend and with stand-ins for the frameworks."""

import dataclasses
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import vmpool
from dlpack_consumer import OnCpu
from vmpool import _installation
from vmpool._pool import Pool

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)


@pytest.fixture
def run(monkeypatch):
    """Runs all Python examples of a page in order, and returns their variables."""

    def on_host(device, settings):
        return Pool(0, dataclasses.replace(settings, host_card=2**30))

    def run(page, **variables):
        exec("".join(examples(page, "python")), variables)
        return variables

    monkeypatch.setattr(_installation, "Pool", on_host)
    monkeypatch.setattr(_installation.installation, "frameworks", {})
    monkeypatch.setattr(_installation.installation, "pools", [])
    return run


def test_the_cupy_page(run, stand_in, capsys):
    pool = run("cupy.md")["pool"]
    assert capsys.readouterr().out == f"{8 * 2**20} {vmpool.stats().held_bytes}\n"
    assert pool.get_limit() == 2**29


def test_the_python_page(run, monkeypatch):
    numpy = pytest.importorskip("numpy", minversion="2.2.5")
    framework = SimpleNamespace(
        prepare=lambda: None, attach=id, current_device=lambda: 0, open_device=id
    )
    monkeypatch.setitem(sys.modules, "vmpool._torch", framework)
    torch = SimpleNamespace(float16="float16", from_dlpack=lambda it: numpy.from_dlpack(OnCpu(it)))
    keys = run("python.md", torch=torch, new_keys=numpy.ones((3, 8, 128)))["keys"]
    assert (keys.shape, torch.from_dlpack(keys).min()) == ((3, 8, 128), 1)


def test_the_page_on_sleep(run, installed, pools):
    run("sleep.md", load_model=lambda: pools[1].alloc(48 * 2**20, 0, None))
    assert [vmpool.is_asleep(tag=name) for name in ("draft", "large")] == [False, True]


@pytest.mark.parametrize("line", examples("launching.md", "sh")[0].splitlines())
def test_the_launcher_s_page(line, tmp_path):
    for program in ("train.py", "package/module.py", "torchrun"):
        (tmp_path / program).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / program).write_text("import os; print('VMPOOL_LAUNCH' in os.environ)")
    _, *arguments = shlex.split(line, comments=True)
    command = [sys.executable, *arguments]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=60)
    assert output == "True\n"
