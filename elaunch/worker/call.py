"""The script that runs a function as a worker. Usage: call.py FILE, with the caller's path and call in FILE."""

import os
import pickle
import sys


def main() -> None:
    with open(sys.argv[1], "rb") as file:
        sys.path[:], sys.argv[:] = pickle.load(file)
        function, arguments = pickle.load(file)
    import cloudpickle

    from elaunch.worker import folder

    path = os.environ[folder.VARIABLE]
    local_rank = int(os.path.basename(path))  # LOCAL_RANK is 0 for all under --virtual-local-rank
    macro = "${local_rank}"
    value = function(*(a.replace(macro, str(local_rank)) if type(a) is str else a for a in arguments))
    try:
        with open(os.path.join(path, "partial"), "wb") as file:
            cloudpickle.dump(value, file)
        os.rename(file.name, os.path.join(path, folder.RESULT))
    except Exception as error:
        os.unlink(os.path.join(path, "partial"))
        with open(os.path.join(path, folder.RESULT_ERROR), "w", errors="backslashreplace") as note:
            note.write(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
