"""The allocators under comparison, in the order of the tables' columns."""

OURS, OURS_RAW, OURS_COMPACT = "vmpool", "vmpool, raw streams", "vmpool, compaction allowed"
OURS_C, OURS_C_UNRETAINED = "vmpool, C", "vmpool, C, not retained"
OURS_RESOURCE, OURS_RESOURCE_UNRETAINED = "vmpool, C++", "vmpool, C++, not retained"
EXPANDABLE, ASYNC = "PyTorch expandable", "cuMemAllocAsync"
# Each allocator's worker program, and its mode.
ALLOCATORS = {
    OURS: ("vmpool-peer", "own"),
    OURS_RAW: ("vmpool-peer", "raw"),
    OURS_C: ("vmpool_c", "retained"),
    OURS_C_UNRETAINED: ("vmpool_c", "unretained"),
    OURS_RESOURCE: ("vmpool_resource", "retained"),
    OURS_RESOURCE_UNRETAINED: ("vmpool_resource", "unretained"),
    OURS_COMPACT: ("vmpool-peer", "compact"),
    "PyTorch": ("torch", "default"),
    EXPANDABLE: ("torch", "expandable"),
    ASYNC: ("async", "default"),
    "RMM pool": ("rmm", "pool"),
    "RMM arena": ("rmm", "arena"),
}
THROUGH_C = (OURS_C, OURS_C_UNRETAINED, OURS_RESOURCE, OURS_RESOURCE_UNRETAINED)


def is_ours(name: str) -> bool:
    return name.startswith(OURS)
