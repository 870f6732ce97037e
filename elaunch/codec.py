"""Typed records as MessagePack, and the frame that carries them on a stream: a 4-byte length, then the body."""

import functools
import socket
import struct
from collections.abc import Iterator
from typing import Any

import msgspec

__all__: list[str] = []

Buffer = bytes | bytearray | memoryview

HEADER = struct.Struct("!I")

encode = msgspec.msgpack.Encoder().encode
_decoder_of = functools.cache(msgspec.msgpack.Decoder)


class Malformed(ConnectionError):
    """The bytes are not the expected record, or their frame is too long. A stream is of no use after that."""


def decode(data: Buffer | msgspec.Raw, kind: Any) -> Any:
    """Returns the record, checked against the type `kind`, or raises `Malformed`."""
    try:
        return _decoder_of(kind).decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError, MemoryError) as error:
        raise Malformed(str(error) or "it does not fit in memory") from None


def raw(record: object) -> msgspec.Raw:
    """Encodes a record that travels inside another, for a reader who learns its type later."""
    return msgspec.Raw(encode(record))


def frame(record: object) -> bytes:
    body = encode(record)
    return HEADER.pack(len(body)) + body


def body_size(header: Buffer, limit_bytes: int) -> int:
    """Returns the size of the body that follows a frame's header, or raises `Malformed` if it is over the limit."""
    size_bytes: int = HEADER.unpack_from(header)[0]
    if size_bytes > limit_bytes:
        raise Malformed(f"a message of {size_bytes} bytes is over the limit of {limit_bytes}")
    return size_bytes


def take_frames(unread: bytearray, kind: Any, limit_bytes: int) -> Iterator[Any]:
    """Removes each whole frame from the start of `unread`, and yields its record."""
    return (decode(body, kind) for body in take_bodies(unread, limit_bytes))


def take_bodies(unread: bytearray, limit_bytes: int) -> Iterator[bytearray]:
    """Removes each whole frame from the start of `unread`, and yields its body."""
    while len(unread) >= HEADER.size and len(unread) >= (end := HEADER.size + body_size(unread, limit_bytes)):
        body = unread[HEADER.size : end]
        del unread[:end]
        yield body


def receive_into(sock: socket.socket, target: memoryview) -> memoryview:
    """Fills `target` from a blocking socket, and returns it."""
    missing = target
    while len(missing):
        if not (count := sock.recv_into(missing)):
            raise ConnectionResetError("it hung up")
        missing = missing[count:]
    return target
