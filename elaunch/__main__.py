"""The commands' entry points. They import next to nothing, so that an early Ctrl-C prints no traceback."""

import gc
import importlib
import sys


def main() -> None:
    _run("elaunch.launcher.cli", postpones_openssl=True)


def ctl_main() -> None:
    _run("elaunch.ctl.cli")


def _run(module_name: str, postpones_openssl: bool = False) -> None:
    if sys.platform != "linux":  # before any import that only Linux has
        print(
            f"elaunch: this command needs Linux, not {sys.platform}. Use a Linux container, or WSL 2.",
            file=sys.stderr,
        )
        sys.exit(2)
    gc.disable()  # loading makes no garbage, and looking for it slows every launch
    try:
        if postpones_openssl:
            importlib.import_module("elaunch.launcher.openssl").postpone()
        cli = importlib.import_module(module_name)
    except KeyboardInterrupt:
        sys.exit(130)
    except (MemoryError, ImportError) as error:
        if isinstance(error, ImportError) and "failed to map segment" not in str(error):
            raise
        print("elaunch: there is too little memory to start. Raise ulimit -v or ulimit -d.", file=sys.stderr)
        sys.exit(75)
    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
