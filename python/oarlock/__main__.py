"""The oarlock command."""

import signal
import sys

from oarlock import _native


def main() -> int:
    """Runs the command, and returns its exit status."""
    # Python's handler only sets a flag, which native code never looks at.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # -P keeps a folder named oarlock in the working directory from hiding the package.
    return _native.run_command(sys.argv[1:], [sys.executable, "-P", "-m", "oarlock"])


if __name__ == "__main__":
    sys.exit(main())
