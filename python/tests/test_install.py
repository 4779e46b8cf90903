"""`install`, with stand-ins for the frameworks."""

import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import vmpool
from vmpool._installation import MAX_DEVICES, installation


@pytest.fixture
def attached(monkeypatch):
    """Replaces both frameworks, and yields the pools that each was given."""
    pools = {}
    for name in ("torch", "cupy"):
        framework = SimpleNamespace(
            prepare=lambda: None,
            device_count=lambda: 2,
            attach=lambda given, name=name: pools.update({name: list(given)}),
            current_device=lambda: 1,
        )
        monkeypatch.setitem(sys.modules, f"vmpool._{name}", framework)
    monkeypatch.setattr(installation, "frameworks", {})
    monkeypatch.setattr(installation, "left_alone", {})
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
    assert len(set(attached["torch"])) == MAX_DEVICES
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
    with pytest.raises(vmpool.Error, match="no pool yet"):
        vmpool.stats()


def test_a_framework_that_objects_is_left_alone_and_the_program_runs_on(attached, capsys):
    sys.modules["vmpool._torch"].prepare = lambda: "a reason"
    for _ in range(2):
        vmpool.install("torch")
    assert capsys.readouterr().err == "vmpool: torch keeps its own allocator: a reason\n"
    assert (attached, vmpool.stats().held_bytes) == ({}, 0)
    assert "NCCL_GRAPH_REGISTER" not in os.environ
    vmpool.install("cupy")
    assert list(attached) == ["cupy"]


@pytest.mark.parametrize("own", [None, "1"])
def test_nccl_registers_nothing_unless_the_user_asks_for_local_buffers(attached, own):
    hooks = [f"{it}_USE_TENSOR_REGISTER_ALLOCATOR_HOOK" for it in ("TORCH_NCCL", "NCCL")]
    os.environ |= dict.fromkeys([*hooks, "NCCL_GRAPH_REGISTER"], "1")
    if own:
        os.environ["NCCL_LOCAL_REGISTER"] = own
    vmpool.install("torch")
    lines = subprocess.check_output("env", text=True).splitlines()
    in_child = {line for line in lines if "_REGISTER" in line}
    assert in_child == {"NCCL_GRAPH_REGISTER=0", f"NCCL_LOCAL_REGISTER={own or 0}"}


@pytest.mark.parametrize("keep_contents", [True, False])
def test_one_device_sleeps_and_wakes(attached, pools, keep_contents):
    vmpool.install("torch")
    installation.pools = pools
    block = pools[1].alloc(4, 0, None)
    value = ctypes.c_int.from_address(block.address)
    value.value = 7
    vmpool.sleep(None, keep_contents)
    assert (vmpool.is_asleep(0), vmpool.is_asleep(), vmpool.stats().held_bytes) == (False, True, 0)
    with pytest.raises(vmpool.Error, match="asleep"):
        pools[1].alloc(4, 0, None)
    vmpool.wake()
    assert (vmpool.is_asleep(), value.value == 7) == (False, keep_contents)
