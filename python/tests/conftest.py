"""Pools on the host backend, under a stand-in for CuPy."""

import importlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import cupy_stand_in
from vmpool._installation import installation
from vmpool._pool import Pool
from vmpool._settings import Settings


@pytest.fixture(autouse=True)
def environment():
    """Undoes what `install` does to the variables."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def pools():
    return [Pool(0, Settings(host_card=2**30, limit=64 * 2**20)) for _ in range(2)]


@pytest.fixture
def stand_in(monkeypatch):
    """What `import cupy` gives, with nothing attached yet."""
    cupy = cupy_stand_in.Cupy()
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(Pool, "allow_peer", lambda *_: None)  # Each host card is alone.
    driver = importlib.import_module("vmpool._cupy.driver")
    driver.capture_id = cupy.cuda.captures.get
    driver.call_when_graph_goes = lambda _, *claim: cupy.cuda.claims.append(claim)
    yield cupy
    for name in [name for name in sys.modules if name.startswith("vmpool._cupy")]:
        del sys.modules[name]


@pytest.fixture
def cuda(stand_in, pools):
    """The stand-in for `cupy.cuda`, with the pools attached."""
    importlib.import_module("vmpool._cupy").attach(pools)
    return stand_in.cuda


@pytest.fixture
def installed(monkeypatch, pools):
    """The pools as those of `vmpool.install`, with device 1 as the current one."""
    framework = SimpleNamespace(
        device_count=lambda: 2,
        current_device=lambda: 1,
        open_device=id,
        make_room=id,
        after_fork=lambda: None,
    )
    monkeypatch.setattr(installation, "frameworks", {"any": framework})
    monkeypatch.setattr(installation, "pools", pools)
    return framework
