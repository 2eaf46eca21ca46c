"""The `ferrogemm` command."""

import signal
import sys

from ._native import run_command


def main() -> int:
    # Python's own handler would hold Ctrl-C back until the command returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return run_command(["ferrogemm", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
