"""The `elaunch` command's entry point."""

import gc
import sys


def main() -> None:
    gc.disable()  # loading makes no garbage, and looking for it slows every launch
    try:
        from elaunch.launcher import cli
    except KeyboardInterrupt:
        sys.exit(130)
    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
