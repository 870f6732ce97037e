import os
import subprocess
import sys

# Stands in for a tensor, which lets another thread collect garbage while it is being freed.
COLLECTS_WHILE_FREED = """
import gc, pickle
from elaunch import rpc

class Collects:
    def __del__(self):
        gc.collect()

class MakesTemporaries:
    def __reduce__(self):
        return len, ([[Collects()] for _ in range(20)],)

print(pickle.loads(rpc.Pickler().serialize(MakesTemporaries())[0]))
"""


def test_garbage_may_be_collected_while_a_messages_temporaries_are_freed():
    env = os.environ | {"PYTHONMALLOC": "debug"}  # so that a use after free always crashes
    command = [sys.executable, "-c", COLLECTS_WHILE_FREED]
    script = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert (script.stdout, script.stderr, script.returncode) == ("20\n", "", 0)
