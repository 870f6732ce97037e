"""The script that runs a function as a worker. Its argument is the call's file, from the worker's folder."""

import os
import pickle
import sys


def _lend_names(names: dict[str, object]) -> None:
    """Puts the caller's classes into a new `__main__`, where `pickle` and `torch.save` look for them."""
    stand_in = type(sys)("__main__")
    stand_in.__dict__.update({"__file__": __file__} | names)
    sys.modules["__elaunch_call__"], sys.modules["__main__"] = sys.modules["__main__"], stand_in


def main() -> None:
    with open(os.path.join(os.environ["ELAUNCH_WORKER_DIR"], sys.argv[1]), "rb") as file:
        callers_path, is_other_python, sys.argv[:] = pickle.load(file)
        own_path = [folder for folder in sys.path if is_other_python and folder != os.path.dirname(__file__)]
        sys.path[:] = callers_path + own_path
        unpickler = pickle.Unpickler(file)
        function, arguments = unpickler.load()
        from_main_script = unpickler.load()
    import cloudpickle

    from elaunch.worker import folder

    path = os.environ[folder.VARIABLE]
    local_rank = int(os.path.basename(path))  # LOCAL_RANK is 0 for all under --virtual-local-rank
    macro = "${local_rank}"
    _lend_names(from_main_script)
    value = function(*(a.replace(macro, str(local_rank)) if type(a) is str else a for a in arguments))
    partial = os.path.join(path, "partial")
    try:
        with open(partial, "wb") as result:
            cloudpickle.dump(value, result)
        os.rename(partial, os.path.join(path, folder.RESULT))
    except Exception as error:
        if os.path.exists(partial):
            os.unlink(partial)
        with open(os.path.join(path, folder.RESULT_ERROR), "w", errors="backslashreplace") as note:
            note.write(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
