"""The `ferrogemm` command."""

import os
import signal
import sys

from ._native import run_command


def main() -> int:
    # Python's own handler would hold Ctrl-C back until the command returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    site_folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_site")
    return run_command(["ferrogemm", *sys.argv[1:]], site_folder)


if __name__ == "__main__":
    sys.exit(main())
