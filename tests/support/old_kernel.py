"""Runs a command, and all that it starts, as if the kernel had no system call numbered 424 or higher.

Usage: python old_kernel.py (ENOSYS | EPERM) COMMAND...

Linux 4.18 answers such calls with ENOSYS, and sandboxes that do not know them with EPERM.
"""

import ctypes
import errno
import os
import struct
import sys

FIRST_NEW_CALL = 424
CLONE3 = 435

_LOAD_WORD, _JUMP_IF_AT_LEAST, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x35, 0x15, 0x06
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2


def command_prefix(error_name):
    return [sys.executable, "-I", __file__, error_name]


def refuse_new_calls(code):
    # From 2.34 on, glibc starts no thread in any program if clone3 fails with anything but ENOSYS. Sandboxes that
    # run such a glibc therefore make this one exception.
    clone3_code = errno.ENOSYS
    rules = [  # operation, rules to skip if true, rules to skip if false, value
        (_LOAD_WORD, 0, 0, 0),  # the call's number
        (_JUMP_IF_AT_LEAST, 1, 0, FIRST_NEW_CALL),
        (_RETURN, 0, 0, _ALLOW),
        (_JUMP_IF_EQUAL, 0, 1, CLONE3),
        (_RETURN, 0, 0, _FAIL_WITH | clone3_code),
        (_RETURN, 0, 0, _FAIL_WITH | code),
    ]
    packed = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = ctypes.create_string_buffer(struct.pack("HP", len(rules), ctypes.addressof(packed)))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    if prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(
        _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program), 0, 0
    ):
        raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")


if __name__ == "__main__":
    refuse_new_calls(getattr(errno, sys.argv[1]))
    os.execvp(sys.argv[2], sys.argv[2:])
