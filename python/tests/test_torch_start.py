"""What the package does before PyTorch starts CUDA, with stand-ins for PyTorch and the shim."""

import importlib
import sys
from unittest import mock

import pytest

from vmpool._framework import NoGpuError


@pytest.fixture
def framework(monkeypatch):
    torch = mock.Mock(__version__="2.11", **{"cuda.is_initialized.return_value": False})
    monkeypatch.setitem(sys.modules, "torch", torch)
    module = importlib.import_module("vmpool._torch")
    module._has_driver = lambda: True
    module._load_shim = mock.Mock(**{"return_value.vmpool_torch_is_late.return_value": 0})
    yield module
    del sys.modules["vmpool._torch"]


def test_no_device_is_counted(framework):
    assert framework.prepare() is None
    assert framework.torch.mock_calls == [mock.call.cuda.is_initialized()]


def test_nothing_is_compiled_with_no_driver(framework):
    framework._has_driver = lambda: False
    with pytest.raises(NoGpuError):
        framework.prepare()
    assert not framework._load_shim.called


@pytest.mark.parametrize(
    ("variable", "value", "objects"),
    [
        ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", True),
        ("PYTORCH_NO_CUDA_MEMORY_CACHING", "0", False),
        ("LD_PRELOAD", "a.so:/lib/torch_memory_saver_hook_mode_preload.abi3.so", True),
        ("LD_PRELOAD", "a.so", False),
    ],
)
def test_pytorch_keeps_its_allocator_for_those_who_need_cuda_malloc(
    framework, monkeypatch, variable, value, objects
):
    monkeypatch.setenv(variable, value)
    assert (variable in (framework.prepare() or "")) == objects
