"""What the scripts print for the test, and the step at which they wait for it. It knows nothing of elaunch."""

import os
import time

SAVE_AT, PAUSE_AT, STEPS = 4, 6, 10


def say(what):
    os.write(1, f"\nrank {os.environ['RANK']} (pid {os.getpid()}) {what}\n".encode())


def before_step(steps_done):
    say(f"has done {steps_done} steps")
    while steps_done == PAUSE_AT and not os.path.exists("go"):
        time.sleep(0.01)


def finish(tensors):
    say(f"ends with {sum(tensor.double().abs().sum().item() for tensor in tensors):.9f}")
