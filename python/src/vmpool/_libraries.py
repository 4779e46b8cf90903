"""Keeps other libraries from treating the pool's memory as if it came from `cudaMalloc`."""

import functools
import os
import sys

from ._startup._vmpool_import_hook import when_imported


def adapt() -> None:
    """Call before any of them has used the pool's memory."""
    _stop_nccl_registering()
    _watch_for_vllm()


def _stop_nccl_registering() -> None:
    """NCCL maps only some chunks of a buffer for its peers, who then write past them. A
    registration also holds on to the old memory after a sleep or a compaction."""
    os.environ["NCCL_GRAPH_REGISTER"] = "0"
    os.environ.setdefault("NCCL_LOCAL_REGISTER", "0")
    for prefix in ("TORCH_NCCL", "NCCL"):
        os.environ.pop(f"{prefix}_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", None)


@functools.cache
def _watch_for_vllm() -> None:
    """Its own all-reduce takes a legacy IPC handle of each tensor in a graph, and ends the process
    if it gets none. It uses NCCL instead if it finds that it was built without that."""

    def turn_off(name: str) -> None:
        vars(sys.modules[name])["custom_ar"] = False

    when_imported(["vllm.distributed.device_communicators.custom_all_reduce"], turn_off)
