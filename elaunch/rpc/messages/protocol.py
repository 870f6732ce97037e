"""Defines the packets that RPC workers send each other. Several may share one message of the mesh."""

from collections.abc import Sequence
from typing import Any

REQUESTS, REPLIES = 0, 1  # channels

# A packet is (kind, number, body, forks, detail, buffers). By kind, `number` and `detail` hold:
CALL = 0  # call id
CREATE = 1  # call id; the RRef's number
FETCH = 2  # call id; the RRef's id, and whether its value is wanted
RESULT = 3  # call id; the result itself, if there is no body
FAILURE = 4  # call id
NOTE = 5  # sequence number; a reference-counting note
NOTE_ACK = 6  # the last sequence number received in order
WAVE = 7  # the wait's number; the fields of a report
GREETING = 8  # the stage of start-up
ABORT = 9  # stream id
MEMBERSHIP = 10  # a step in joining or leaving
RELEASE = 11  # 0; which autograd contexts are closed
SUBSCRIPTION = 12  # the number of an autograd context whose release the sender wants to hear of
PROFILE = 13  # call id; what the callee ran, ahead of its reply
PUSH = 14  # 0; the key under which the receiver expects it
Packet = tuple[int, int, Any, Sequence[Any], Any, Sequence[Any]]

# A call in an autograd context or under torch's legacy profiler has a dict as its `detail`, with these keys.
DETAIL, CONTEXT, PROFILED = range(3)
