"""The private folder through which one worker and its agent talk. What the bootstrap runs spells these itself."""

VARIABLE = "ELAUNCH_WORKER_DIR"
JOB_STORE_VARIABLE = "ELAUNCH_JOB_STORE"
# A worker has these in a job of roles.
JOB_KEY_VARIABLE, UNIT_VARIABLE = "ELAUNCH_JOB_KEY", "ELAUNCH_UNIT"
ALONE_VARIABLE = "ELAUNCH_RESTARTS_ALONE"  # Such a worker also saves alone, as a world of one.
OTHER_UNITS_VARIABLE = (
    "ELAUNCH_HAS_OTHER_UNITS"  # The job may have workers that do not restart with this one.
)
# A job that a worker starts in turn must not inherit them.
ROLE_VARIABLES = (JOB_STORE_VARIABLE, JOB_KEY_VARIABLE, UNIT_VARIABLE, ALONE_VARIABLE, OTHER_UNITS_VARIABLE)

CRASH = "crash"  # three lines (time, exit code, summary), then a traceback
UNWINDING = "unwinding"  # the same, for the exception being handled at UNWINDING_SIGNAL
FAULT = "fault"  # the Python stack at a fatal signal
STACKS = "stacks"  # the Python stacks, appended at each STACK_SIGNAL
KILLED_CHILDREN = "killed-children"  # at a crash, a pid and a signal for each child that had been killed
COLLECTIVES = "collectives"  # see elaunch.worker.flight_recorder
COLLECTIVES_WANTED = "collectives-wanted"  # a FIFO: opening it has the worker write that file
TIMEOUT_DUMP = "timeout-dump-"  # and then a rank: torch's pickled record, written when NCCL times out
STOP = "stop"  # two int64: calls of should_stop() begun, and the call from which it is true
PROGRESS = "progress"  # heartbeats and sections: see elaunch.worker.progress
IMPORTS = "imports"  # the journal of imports, which a worker keeps only if the agent has made the file
RESTART_POINT = "restart-point"  # where the agent listens, if it would keep one
WATCH_SET_UP = "watch-set-up"  # the agent makes it once it knows that the script calls restart_from_here()
TEARDOWN = "teardown"  # where the agent listens for a failed worker that the next round need not wait for
STILL_WRITING = "still-writing"  # the agent makes it to give a crashed worker more time, which removes it
RESULT = "result"  # a function's pickled value
RESULT_ERROR = "result-error"  # why there is none

STACK_SIGNAL = 41  # SIGRTMIN + 7 with glibc
UNWINDING_SIGNAL = 42
CHECKPOINT_SOCKET_VARIABLE = "ELAUNCH_CHECKPOINT_SOCKET"  # the holder's name in the abstract namespace
# Two lines: ELAUNCH_CHECKPOINT_DIR as the agent got it, and the folder that the job uses.
CHECKPOINT_FOLDER_VARIABLE = "ELAUNCH_CHECKPOINT_FOLDER"
EXIT_TIMEOUT_VARIABLE = (
    "ELAUNCH_EXIT_TIMEOUT"  # the seconds that a crashed worker has to exit, unless it is still writing
)
NOT_RUNNABLE = "cannot be run: "  # begins the summary of a crash when the module is not found
