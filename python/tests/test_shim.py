"""How the PyTorch shim is built and cached, with a script for a compiler, and its arithmetic."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import vmpool
from vmpool import _shim


@pytest.fixture
def build(tmp_path, monkeypatch):
    headers = tmp_path / "triton/backends/nvidia/include"
    (headers / "crt").mkdir(parents=True)
    (headers / "cuda_runtime.h").touch()
    (headers / "crt/host_defines.h").touch()
    compiler = tmp_path / "compiler"
    compiler.write_text('echo >> "$0.runs"; while [ "$1" != -o ]; do shift; done; touch "$2"')
    monkeypatch.setenv("CXX", f"sh {compiler}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda version: _shim.build(tmp_path / "torch", version, cxx11_abi=True)


def test_each_pytorch_is_compiled_for_once_however_many_ask(build, tmp_path):
    with ThreadPoolExecutor(8) as ranks:
        shims = set(ranks.map(build, ["2.11.0", "2.11.1"] * 4))
    assert len(shims) == (tmp_path / "compiler.runs").read_text().count("\n") == 2


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("CXX", "no-such-compiler", "needs a C\\+\\+17 compiler"),
        ("CXX", "sh -c 'echo sy\"\"ntax >&2; exit 1'", "(?s)cannot compile.*syntax"),
        ("XDG_CACHE_HOME", __file__, "Set XDG_CACHE_HOME"),
    ],
)
def test_a_failed_build_says_why_and_can_be_tried_again(build, variable, value, message):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(variable, value)
        with pytest.raises(vmpool.Error, match=message):
            build("2.11.0")
    assert build("2.11.0").exists()


def test_a_shim_that_others_could_have_changed_is_compiled_again(build, tmp_path):
    shim = build("2.11.0")
    shim.chmod(0o775)
    shim.parent.chmod(0o777)
    with pytest.raises(vmpool.Error, match="others may write"):
        _shim.load(shim)
    assert build("2.11.0") == shim
    assert (tmp_path / "compiler.runs").read_text().count("\n") == 2
    assert [path.stat().st_mode & 0o022 for path in (shim, shim.parent)] == [0, 0]


def test_a_link_in_place_of_the_shim_is_replaced(build):
    shim = build("2.11.0")
    shim.unlink()
    shim.symlink_to(__file__)
    assert not build("2.11.0").is_symlink()


def test_a_folder_that_stays_open_to_others_is_passed_over(build, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    (tmp_path / "cache/vmpool").symlink_to(tmp_path / "open")
    assert build("2.11.0").parent.name == f"vmpool-{os.geteuid()}"


def test_another_user_s_files_are_not_trusted():
    owned_by = [SimpleNamespace(st_uid=it, st_mode=0o755) for it in (os.geteuid() + 1, 0)]
    assert [_shim._is_protected(status) for status in owned_by] == [False, True]


def test_under_an_open_folder_the_file_that_was_checked_is_loaded(tmp_path):
    tmp_path.chmod(0o777)
    command = ["cc", "-shared", "-xc", "-", "-o", tmp_path / "shim.so"]
    subprocess.run(command, input=b"int seven(void) { return 7; }", check=True, umask=0o022)
    library = _shim.load(tmp_path / "shim.so")
    assert (library._name.startswith("/proc/"), library.seven()) == (True, 7)


def test_an_old_release_is_refused_and_an_unknown_one_is_tried(build, monkeypatch):
    with pytest.raises(vmpool.Error, match=r"2\.8 or later, not 2\.7"):
        build("2.7.1+cu128")
    assert build("3.0.0a0+git1234").exists()
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(vmpool.Error, match=r"for 2\.99: this vmpool knows releases up to 2\."):
        build("2.99.0")


def test_kept_memory_is_cut_up_by_best_fit_and_joined_again(tmp_path):
    source, shim = (
        Path(__file__).with_name("ranges_model.cpp"),
        Path(_shim.__file__).parent / "shim",
    )
    command = ["c++", "-std=c++17", "-O1", "-I", shim, source, "-o", tmp_path / "model"]
    subprocess.run(command, check=True)
    assert subprocess.run(tmp_path / "model").returncode == 0
