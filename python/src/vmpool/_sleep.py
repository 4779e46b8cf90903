"""Tags, and giving memory back to the card while everything keeps its address."""

import contextlib
from collections.abc import Iterator

from ._extension import swap_tag
from ._installation import installation


@contextlib.contextmanager
def tag(name: str | None) -> Iterator[None]:
    """Gives a tag to all that this thread allocates inside, so that it can `sleep` by itself.

    That includes a `GrowableArray` that is made inside, a graph that is captured inside, and the
    gradients of a backward pass, which then runs on this thread. The innermost tag counts.

    Args:
        name: From 1 to 64 bytes, or None for no tag.
    """
    before = swap_tag(name)
    try:
        with installation.under_tag():
            yield
    finally:
        swap_tag(before)


def sleep(
    device: int | None = None,
    keep_contents: bool = True,
    *,
    tag: str | None = None,
    keep_backup: bool = False,
) -> None:
    """Waits for `device`, and gives a tag's memory, or all of the pool's, back to the card.

    Tensors, arrays and captured graphs keep their addresses. Until `wake` they may be deleted but
    not used, by any thread: a kernel that touches one faults, and that ends the CUDA context.
    Making a new one fails. None may be registered with NCCL or a network card, which would go on
    using the old memory. What is asleep already stays as it is.

    Args:
        device: By default the current one.
        keep_contents: Keep all values in host memory. Otherwise they are unspecified after `wake`.
        tag: Only this tag sleeps, and the rest of the pool goes on working.
        keep_backup: Keep that host memory after `wake`, which makes the next sleep faster. A later
            sleep without this gives it back.

    Raises:
        Error: No such tag has been used, a graph is being captured, another process has some of
            the memory, or the host has too little. Nothing was lost.
    """
    installation.pool(device).sleep(tag, keep_contents=keep_contents, keep_backup=bool(keep_backup))


def wake(device: int | None = None, *, tag: str | None = None) -> None:
    """Ends the `sleep` of one tag on `device`, or by default of everything.

    If the whole pool is asleep, the memory with no tag wakes with any tag.

    Raises:
        MemoryError: There is no room for all of it. The pool took none, and it sleeps on.
    """
    installation.pool(device).wake(tag)


def is_asleep(device: int | None = None, *, tag: str | None = None) -> bool:
    """Whether a tag on `device`, or by default the whole pool, must `wake` before it is used."""
    return installation.pool(device).is_asleep(tag)
