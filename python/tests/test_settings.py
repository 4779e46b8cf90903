"""Arguments to `install` are checked before any framework is touched."""

import os

import pytest

import vmpool
from vmpool._settings import Settings, _size


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (None, 0),
        (4096, 4096),
        ("4096", 4096),
        ("8GiB", 8 * 2**30),
        (" 1.5 g ", 3 * 2**29),
        ("500MB", 500 * 10**6),
        ("1.7K", 1741),
    ],
)
def test_sizes_are_read_as_the_command_reads_them(size, expected):
    assert _size("limit", size) == expected


@pytest.mark.parametrize(
    "size", [0, -1, 2**64, "", "0.8", "-1G", "8 gigs", "0GiB", "9E", "99E", 0.8, True]
)
def test_a_bad_size_names_its_argument(size):
    with pytest.raises((TypeError, ValueError), match="limit must be"):
        vmpool.install("torch", limit=size)


@pytest.mark.parametrize("frameworks", [(), ("jax",), (["torch"],)])
def test_frameworks_must_be_named(frameworks):
    with pytest.raises(ValueError, match='"torch", "cupy" or both'):
        vmpool.install(*frameworks)


@pytest.mark.parametrize("value", ["false", 1, None])
def test_only_true_allows_compaction(value):
    with pytest.raises(TypeError, match="compact must be True or False"):
        vmpool.install("torch", compact=value)


def test_only_true_turns_sharing_on():
    with pytest.raises(TypeError, match="share must be True or False"):
        vmpool.install("torch", share="no")


def test_no_two_pools_get_the_same_trace(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "3")
    with pytest.raises(ValueError, match=r"must contain {rank}"):
        Settings(trace=str(tmp_path / "{device}")).check_trace()
    child = Settings(trace="/run.trace", is_child=True)
    assert child.trace_path(1) == f"/run.rank3.pid{os.getpid()}.device1.trace".encode()
    settings = Settings(trace=str(tmp_path / "{rank}-{device}"))
    settings.check_trace()
    assert settings.trace_path(1) == bytes(tmp_path / "3-1")


@pytest.mark.parametrize("name", ["missing/trace", "."])
def test_a_trace_that_cannot_be_written_is_refused_at_once(tmp_path, name):
    with pytest.raises(ValueError, match="writable folder"):
        Settings(trace=str(tmp_path / name)).check_trace()
