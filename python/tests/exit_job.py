"""Exits with live memory, while a daemon thread is at the place that the argument names."""

import gc
import importlib
import sys
import threading
import time

import cupy_stand_in
from vmpool._pool import Pool
from vmpool._settings import Settings

sys.modules["cupy"] = cupy_stand_in.Cupy()
importlib.import_module("vmpool._cupy").attach([Pool(0, Settings(host_card=2**30))])
cuda, arrived = sys.modules["cupy"].cuda, threading.Event()


class StuckStream(cupy_stand_in.Stream):
    def __del__(self, sleep=time.sleep):
        arrived.set()
        while True:
            sleep(0.001)


class SlowToGo:
    """Draws the exit out, so that the thread asks for the GIL during it.

    There is no event to wait for, since a thread that has asked never runs again.
    """

    def __del__(self, sleep=time.sleep):
        sleep(0.1)


def allocating(alloc=cuda.alloc, arrive=arrived.set):
    while alloc(1):
        arrive()


def dropping_a_stream():
    cuda.streams[0] = StuckStream()
    pointer = cuda.alloc(1)
    cuda.streams[0] = None
    del pointer


def collecting_garbage():
    gc.disable()
    cycle = [StuckStream()]
    cycle.append(cycle)
    del cycle
    cuda.alloc(2**40)


sys.last_to_go = [cuda.alloc(1), SlowToGo()]
threading.Thread(target=globals()[sys.argv[1]], daemon=True).start()
arrived.wait()
