"""Serves torch's own `TCPStore` until it is killed.

Usage: python torch_store_server.py HOST PORT FOLDER, with a listening socket on descriptor 3. FOLDER is where a
worker found torch. Descriptor 4 gets a byte once the store answers.
"""

import os
import signal
import sys


def main() -> None:
    host, port, folder = sys.argv[1:]
    sys.path[:] = [path for path in (*sys.path, folder) if path and path != os.path.dirname(__file__)]
    from torch.distributed import TCPStore

    _store = TCPStore(host, int(port), is_master=True, wait_for_workers=False, master_listen_fd=3)
    os.write(4, b".")
    while True:
        signal.pause()


if __name__ == "__main__":
    main()
