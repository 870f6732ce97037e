"""Awkward scripts under plain `python`, cold and warm. All three must see and do the same."""

import re
import subprocess
import sys
import textwrap

import pytest

from tests.warm.rig import install

PRELOAD = "keepsake,logging,multiprocessing.pool,concurrent.futures.process,asyncio,random,tempfile,pickle"
KEEPSAKE = """
    import atexit, logging, sys
    import __main__ as main
    argv, stdout = sys.argv, sys.stdout
    log = logging.getLogger("keepsake")
    log.addHandler(logging.StreamHandler(sys.stdout))
    atexit.register(print, "the library's exit handler")
"""
SCRIPTS = {
    "main module": """
        import sys, __main__, pickle
        class Mine: pass
        print(__name__, __file__, __spec__, __package__, type(__loader__), vars(__main__) is globals())
        print(sorted(globals()), sys.argv, sys.path, sys.flags, type(pickle.loads(pickle.dumps(Mine()))))
        print(keepsake.main is __main__, keepsake.argv is sys.argv, len(sys.meta_path), sys.gettrace())
        print([name for name in sys.modules if "elaunch" in name and "editable" not in name])
    """,
    "environment and folder": """
        import os, subprocess
        ours = ("ELAUNCH_", "TORCH", "MASTER_", "ROLE_", "GROUP_", "LOCAL_", "RANK", "WORLD_", "OMP_")
        print(sorted(item for item in os.environ.items() if not item[0].startswith(ours)))
        print(os.getcwd(), os.umask(0), subprocess.check_output("echo $RANK", shell=True))
        print(b"RANK=0" in open("/proc/self/environ", "rb").read().split(b"\\0"))
        print(open("/proc/self/cmdline").read().split("\\0")[-3:])
    """,
    "streams": """
        import os, sys
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            print(stream.name, stream.mode, stream.fileno(), stream.encoding, stream.errors, stream.isatty(),
                  stream.seekable(), stream.line_buffering, stream.write_through, type(stream.buffer),
                  os.get_inheritable(stream.fileno()), os.get_blocking(stream.fileno()))
        print(repr(input()), repr(sys.stdin.read()), keepsake.stdout is sys.stdout is sys.__stdout__)
        keepsake.log.warning("through a handler made at import")
        print("unflushed", end="")
        os._exit(0)
    """,
    "signals and scheduling": """
        import os, resource, signal, threading
        print([(number, signal.getsignal(number)) for number in range(1, 32)], signal.set_wakeup_fd(-1))
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []), os.sched_getaffinity(0), os.sched_getscheduler(0))
        print(os.nice(0), resource.getrlimit(resource.RLIMIT_NOFILE), os.getsid(0) == os.getpid())
        print(threading.enumerate()[0].name, threading.main_thread().native_id == os.getpid())
        print(len(os.listdir("/proc/self/task")), [
            fd for fd in range(3, 99) if os.path.exists(f"/proc/self/fd/{fd}")
            and not os.readlink(f"/proc/self/fd/{fd}").endswith(("/fault", "/stacks"))])
    """,
    "shutdown": """
        import atexit, gc, threading
        class Last:
            def __del__(self): print("finalised")
        last = Last()
        atexit.register(print, "the script's exit handler")
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
        print(gc.isenabled(), gc.get_threshold())
    """,
    "exit code": "raise SystemExit(42)",
    "exit message": "raise SystemExit('gave up')",
    "traceback": """
        try: {}["key"]
        except KeyError as error: raise ValueError("outer") from error
    """,
    "traceback through imports": """
        import warner
        import broken
    """,
    "syntax error": "import os\nif",
    "interrupt": "import os, signal, time\nos.kill(os.getpid(), signal.SIGINT)\ntime.sleep(60)",
    "modules named like ours": """
        import ctypes
        print(ctypes.MINE)
    """,
    "multiprocessing": """
        import concurrent.futures, multiprocessing, os
        def work(number): return number * 2, __name__, os.environ["RANK"]
        if __name__ == "__main__":
            print(multiprocessing.current_process().name, multiprocessing.parent_process())
            for method in ("fork", "spawn", "forkserver"):
                with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
                    print(pool.submit(work, 1).result())
    """,
    "asyncio": """
        import asyncio
        async def main():
            print(await (await asyncio.create_subprocess_shell("exit 3")).wait())
        asyncio.run(main())
    """,
}
WITNESS = "import keepsake, posix; keepsake.IMPORTED_BY != posix.getpid() and open('was-warm', 'w').close()\n"


def observe(lab, command, stdin=b"first\nrest"):
    done = subprocess.run(
        command,
        cwd=lab.folder,
        env=lab.env | {"RANK": "0"},
        input=stdin,
        capture_output=True,
        start_new_session=True,
        timeout=150,
    )
    stderr = re.sub(r"(?m)^elaunch: .*\n(    .*\n|\n)*", "", done.stderr.decode())
    return (
        done.returncode if done.returncode >= 0 else 128 - done.returncode,
        done.stdout.decode().strip(),
        stderr,
    )


def compare(lab, *arguments, preload=PRELOAD):
    python = observe(lab, [sys.executable, "-u", *arguments])
    assert python[0] or python[1]
    launcher = [sys.executable, "-m", "elaunch"]
    assert observe(lab, [*launcher, "--warm=off", *arguments]) == python
    assert not (lab.folder / "was-warm").exists()
    assert observe(lab, [*launcher, "--warm=always", f"--preload={preload}", *arguments]) == python
    assert (lab.folder / "was-warm").exists() or "SyntaxError" in python[2]
    return python


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_cannot_tell(lab, name):
    warner = "import warnings; warnings.warn('from the importer', stacklevel=2)"
    keepsake = "" if name == "syntax error" else KEEPSAKE  # a preloaded exit handler would run all the same
    install(lab, keepsake=keepsake, broken="import deeper", deeper="1 / 0", warner=warner)
    (lab.folder / "app").mkdir()
    lab.script("MINE = True", "app/ctypes.py", "")
    script = lab.script(WITNESS + textwrap.dedent(SCRIPTS[name]), "app/script.py", "")
    status, _, stderr = compare(lab, script, "--flag", "two words")
    assert status == 0 or name.startswith(("exit", "traceback", "syntax", "interrupt")), stderr


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [("-m", "app.train"), ("-m", "app"), ("app",)], ids=" ".join)
def test_a_module_or_folder_cannot_tell(lab, arguments):
    install(lab, keepsake=KEEPSAKE)
    (lab.folder / "app").mkdir()
    lab.script("import sys; print(sys.argv)", "app/__init__.py", "")
    body = WITNESS + "import sys; print(__name__, __spec__.name, __package__, __file__, sys.argv, sys.path)"
    for name in ("app/train.py", "app/__main__.py"):
        lab.script(body, name, "")
    assert compare(lab, *arguments, "x")[0] == 0


@pytest.mark.slow
def test_data_loader_workers_under_fork_and_spawn(lab):
    install(lab, keepsake="")
    body = """
        import torch
        class Noise(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): return torch.rand(2) + index
        if __name__ == "__main__":
            torch.manual_seed(1)
            for method in ("fork", "spawn"):
                print(list(torch.utils.data.DataLoader(Noise(), 2, num_workers=1, multiprocessing_context=method)))
            print(torch.get_num_threads(), torch.ones(300, 300).mm(torch.ones(300, 300)).sum())
    """
    script = lab.script(WITNESS + textwrap.dedent(body), prelude="")
    assert compare(lab, script, preload="keepsake,torch")[0] == 0
