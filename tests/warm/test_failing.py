"""A worker that fails by an exception or an exit status finishes its work, and skips the teardown."""

import gzip
import lzma
import zipfile

import pytest

SCRIPT = """
    import atexit, ctypes, gzip, lzma, threading, zipfile
    class Teardown:
        def __del__(self, write=os.write): write(1, b"teardown")
    teardown = Teardown()
    files = [open("plain", "w"), gzip.open("text.gz", "wt"), lzma.open("text.xz", "wt")]
    for file in files:
        file.write("kept")
    archive = zipfile.ZipFile("archive.zip", "w")
    archive.writestr("name", "kept")
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(b"by-c", b"w")))
    atexit.register(print, "second handler")
    atexit.register(lambda: (print("first handler"), files[0].write(" late")))
    threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
    try:
        %s
    finally:
        print("finally")
"""


@pytest.mark.parametrize("warm", ["off", "always"])
@pytest.mark.parametrize(("ending", "status"), [("1 / 0", 1), ("sys.exit(7)", 7)])
def test_a_failed_worker_loses_nothing(lab, warm, ending, status):
    agent = lab.run(f"--warm={warm}", "--preload=gzip,threading", lab.script(SCRIPT % ending), status=status)
    assert agent.stdout.splitlines() == ["finally", "thread", "first handler", "second handler"]
    assert (lab.folder / "plain").read_text() == "kept late"
    assert (lab.folder / "by-c").read_text() == "kept"
    assert gzip.decompress((lab.folder / "text.gz").read_bytes()) == b"kept"
    assert lzma.decompress((lab.folder / "text.xz").read_bytes()) == b"kept"
    with zipfile.ZipFile(lab.folder / "archive.zip") as archive:
        assert archive.read("name") == b"kept"


def test_a_worker_that_succeeds_is_torn_down_as_usual(lab):
    assert "teardown" in lab.run(lab.script(SCRIPT % "sys.exit(0)")).stdout
