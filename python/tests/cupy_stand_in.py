"""As much of CuPy as vmpool calls, for tests that have no GPU."""

import threading
from types import SimpleNamespace

PER_THREAD_STREAM = 2


class Stream:
    ptr, device_id = 0, -1


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    pass


class BaseMemory:
    __slots__ = ("device_id", "ptr", "size")


class MemoryPool:
    __slots__ = ("limit",)

    def __init__(self):
        self.limit = 0

    def malloc(self, size):
        return "CuPy's own memory"

    def total_bytes(self):
        return 0

    def set_limit(self, size=None, fraction=None):
        object.__setattr__(self, "limit", size if fraction is None else int(fraction * 2**30))

    def get_limit(self):
        return object.__getattribute__(self, "limit")


class Cuda:
    """The module `cupy.cuda`. A test sets `device` and `streams` to choose the current ones."""

    BaseMemory, MemoryPool, Stream = BaseMemory, MemoryPool, Stream
    memory = SimpleNamespace(OutOfMemoryError=OutOfMemoryError)

    class MemoryPointer:
        def __init__(self, mem, offset):
            self.mem, self.ptr = mem, mem.ptr + offset

    def __init__(self):
        self.device, self.streams = 0, [Stream(), Stream()]
        self.peers = {(0, 1), (1, 0)}  # Pairs of a device and another that it can reach.
        self.captures = captures = {}  # From a stream's handle to its capture's number.
        self.claims = []  # What the driver would call as each graph goes.
        self.waits, self.queued = [], []
        self.runtime = SimpleNamespace(
            CUDARuntimeError=CUDARuntimeError,
            getDevice=lambda: self.device,
            getDeviceCount=lambda: len(self.streams),
            deviceCanAccessPeer=lambda *pair: pair in self.peers,
            memGetInfo=lambda: (0, 0),
            deviceSynchronize=lambda: self.waits.append(self.device),
        )
        local = threading.local()
        self.memory_hook = SimpleNamespace(get_memory_hooks=lambda: vars(local))

        class MemoryHook:
            def __enter__(self):
                vars(local)["hook"] = self
                return self

            def __exit__(self, *_):
                del vars(local)["hook"]

        class CapturingStream(Stream):
            ptr = PER_THREAD_STREAM

            def begin_capture(self, mode=None):
                captures[self.ptr] = 1

            def end_capture(self):
                del captures[self.ptr]
                return SimpleNamespace(host_funcargs=[])

            def launch_host_func(self, callback, arg):
                cuda.queued.append(lambda: callback(arg))

            def add_callback(self, callback, arg):
                cuda.queued.append(lambda: callback(self, 0, arg))

        cuda = self

        class Device:
            mem_info = property(lambda _: (0, 0))

            def __init__(self, number):
                self.number = number

            def __enter__(self):
                self.before, cuda.device = cuda.device, self.number

            def __exit__(self, *_):
                cuda.device = self.before

        self.MemoryHook, self.stream = MemoryHook, SimpleNamespace(_BaseStream=CapturingStream)
        self.Device = Device

    def get_current_stream(self, device):
        return self.streams[device]

    def set_allocator(self, allocator):
        self.alloc = allocator

    def get_allocator(self):
        return self.alloc


class Cupy:
    def __init__(self):
        self.cuda, self._pool = Cuda(), MemoryPool()
        self.cuda.set_allocator(self._pool.malloc)

    def ones(self, length):
        return self.cuda.alloc(8 * length)

    def get_default_memory_pool(self):
        return self._pool
