"""Waits for PyTorch or CuPy to be imported, and only then loads vmpool.

The launcher puts this folder on PYTHONPATH, so that every Python started under it runs this
file first. That may be another release of Python, or an environment that has no vmpool.
"""

import os
import sys

from _vmpool_import_hook import when_imported  # type: ignore[import-not-found]


def _install_under(name: str) -> None:
    try:
        from vmpool import _inherit
    except ImportError:
        return
    _inherit.from_launcher(name)


def _run_the_hidden_sitecustomize() -> None:
    """Python runs only the first `sitecustomize` on its path, and the user may have one too."""
    this, folder = sys.modules.pop(__name__), os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


when_imported(("torch", "cupy"), _install_under)
_run_the_hidden_sitecustomize()
