"""`python -m vmpool`: becomes the program that it is given, with vmpool under it."""

import argparse
import os
import sys

from . import _inherit
from ._settings import Settings


def main() -> None:
    parser = _parser()
    flags = vars(parser.parse_args())
    is_module, program = flags.pop("m"), flags.pop("program")
    if not program:
        parser.error("name a script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's -E, -I and -S would keep vmpool out of the program")
    try:
        settings = Settings.parse(**flags)
        settings.check_trace()
    except ValueError as error:
        parser.error(str(error))
    command = [sys.executable, *_python_flags(), *(["-m"] if is_module else []), *program]
    os.execve(sys.executable, command, os.environ | _inherit.environment(settings))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m vmpool",
        usage="%(prog)s [flags] (script | -m module) [arguments]",
        description="Runs a Python program and its children with vmpool under PyTorch and CuPy.",
        epilog="A size is bytes or a form such as 8GiB, for each device of each process.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--limit", metavar="SIZE", help="the most that a pool may hold")
    add("--headroom", metavar="SIZE", help="memory to leave free on the card")
    add("--overflow", metavar="SIZE", help="host memory that may make up for a full card")
    add("--max-chunk", metavar="SIZE", help="the largest piece to ask the driver for")
    add("--trace", metavar="FILE", help="record every allocation, for `vmpool replay`")
    add(
        "--compact",
        action="store_true",
        help="faster first steps, but unsafe with NCCL or other threads: see help(vmpool.install)",
    )
    add("--share", action="store_true", help="trade idle cache with other jobs that share")
    add("-m", action="store_true", help="the program is a module")
    add("program", nargs=argparse.REMAINDER, help="a script or module, and its arguments")
    return parser


def _python_flags() -> list[str]:
    """What came before `-m vmpool`, which may also be spelled `-mvmpool` or `-um vmpool`."""
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    last = flags.pop()
    joined = (last if last.startswith("-") else flags.pop()).partition("m")[0]
    return flags if joined == "-" else [*flags, joined]


if __name__ == "__main__":
    main()
