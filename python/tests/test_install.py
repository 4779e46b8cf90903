"""`install`, with stand-ins for the frameworks."""

import ctypes
import subprocess
import sys
from types import SimpleNamespace

import pytest

import vmpool
from vmpool._installation import installation


@pytest.fixture
def attached(monkeypatch):
    """Replaces both frameworks, and yields the pools that each was given."""
    pools = {}
    for name in ("torch", "cupy"):
        framework = SimpleNamespace(
            prepare=lambda: 2,
            attach=lambda given, name=name: pools.update({name: list(given)}),
            current_device=lambda: 1,
        )
        monkeypatch.setitem(sys.modules, f"vmpool._{name}", framework)
    monkeypatch.setattr(installation, "frameworks", {})
    monkeypatch.setattr(installation, "pools", [])
    return pools


def test_importing_vmpool_imports_no_framework(tmp_path):
    for name in ("torch", "cupy"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(1)")
    assert subprocess.run([sys.executable, "-c", "import vmpool"], cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_missing_framework_is_named(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(vmpool.Error, match=f"cannot install vmpool under {name}"):
        vmpool.install(name)


def test_frameworks_share_one_pool_for_each_device(attached):
    vmpool.install("torch", limit="1GiB")
    vmpool.install("cupy")
    vmpool.install("torch", limit=2**30)
    assert attached["torch"] == attached["cupy"]
    assert len(set(attached["torch"])) == 2
    assert vmpool.stats().limit_bytes == 2**30
    with pytest.raises(vmpool.Error, match="other settings"):
        vmpool.install("torch", limit="2GiB")
    for device in (-1, 2):
        with pytest.raises(ValueError, match=f"no device {device}"):
            vmpool.stats(device)


def test_compaction_is_chosen_by_the_first_call_alone(attached):
    vmpool.install("torch")
    with pytest.raises(vmpool.Error, match="other settings"):
        vmpool.install("cupy", compact=True)


def test_nothing_is_installed_if_one_framework_refuses(attached):
    def refuse():
        raise vmpool.Error("too late")

    sys.modules["vmpool._cupy"].prepare = refuse
    with pytest.raises(vmpool.Error, match="too late"):
        vmpool.install("torch", "cupy")
    assert not attached
    with pytest.raises(vmpool.Error, match="not installed"):
        vmpool.stats()


@pytest.mark.parametrize("keep_contents", [True, False])
def test_one_device_sleeps_and_wakes(attached, pools, keep_contents):
    vmpool.install("torch")
    installation.pools = pools
    block = pools[1].alloc(4, 0, None)
    value = ctypes.c_int.from_address(block.address)
    value.value = 7
    vmpool.sleep(keep_contents=keep_contents)
    assert (vmpool.is_asleep(0), vmpool.is_asleep(), vmpool.stats().held_bytes) == (False, True, 0)
    with pytest.raises(vmpool.Error, match="asleep"):
        pools[1].alloc(4, 0, None)
    vmpool.wake()
    assert (vmpool.is_asleep(), value.value == 7) == (False, keep_contents)
