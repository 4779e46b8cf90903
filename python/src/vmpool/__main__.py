"""`python -m vmpool`: hands its arguments to the command, which becomes the program."""

import os
import signal
import sys


def main() -> None:
    if sys.flags.ignore_environment or sys.flags.no_site:
        message = "error: Python's -E, -I and -S would keep vmpool out of the program"
        print(message, file=sys.stderr)
        sys.exit(2)
    package = os.path.dirname(__file__)
    command = [os.path.join(package, "_command"), "python", f"--interpreter={sys.executable}"]
    command += [f"--startup={os.path.join(package, '_startup')}"]
    command += [f"--interpreter-flag={flag}" for flag in _python_flags()]
    # Python ignores these, and a program inherits that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(command[0], command + sys.argv[1:])


def _python_flags() -> list[str]:
    """What came before `-m vmpool`, which may also be spelled `-mvmpool` or `-um vmpool`."""
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    last = flags.pop()
    joined = (last if last.startswith("-") else flags.pop()).partition("m")[0]
    return flags if joined == "-" else [*flags, joined]


if __name__ == "__main__":
    main()
