"""These tests need a GPU, PyTorch and CuPy, and fail without them."""

import gc

import pytest
import torch

import vmpool


@pytest.fixture
def pool():
    """Both frameworks on one 2 GiB pool with nothing cached. Yields that limit."""
    limit = 2 * 2**30
    vmpool.install("torch", "cupy", limit=limit)
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    yield limit
    torch.cuda.synchronize()
