"""Decides where each stream of each worker goes, round by round."""

from __future__ import annotations

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from string import Template

from elaunch.agent.output.console import Console
from elaunch.agent.output.files import LogFile, LogFolder
from elaunch.agent.output.lines import ConsoleLines, MatchingLines
from elaunch.agent.output.scheduler import ReadScheduler
from elaunch.agent.output.specs import DefaultLogsSpecs, Std, streams_of
from elaunch.agent.output.stream import Sink, Stream
from elaunch.errors import ConfigError

_DEFAULT_PREFIX = "[${role_name}${local_rank}]:"
_NAMES = {Std.OUT: "stdout", Std.ERR: "stderr"}


class JobOutput:
    """The output settings of one agent, and its log folder."""

    def __init__(
        self,
        console: Console,
        specs: DefaultLogsSpecs,
        *,
        prefix_template: str | None = None,
        always_prefixes: bool = False,
        stdout_filters: Sequence[str] = (),
        stderr_filters: Sequence[str] = (),
    ) -> None:
        self._console = console
        self._specs, self._always_prefixes = specs, always_prefixes
        self._prefix = Template(prefix_template or _DEFAULT_PREFIX)
        self._needles = {
            Std.OUT: [os.fsencode(text) for text in stdout_filters if text],
            Std.ERR: [os.fsencode(text) for text in stderr_filters if text],
        }
        self.logs: LogFolder | None = None
        if specs.log_dir and specs.log_dir != os.devnull:
            self.logs = LogFolder(os.path.abspath(os.path.expanduser(specs.log_dir)), console.say)
            self.logs.check()
        elif not specs.log_dir and (specs.redirects or specs.tee or any(self._needles.values())):
            self.logs = LogFolder(_temporary_folder(), console.say)
            console.say(f"logs are in {self.logs.path} (choose the place with --log-dir)")

    async def open_round(
        self, job_id: str, run: str, round: int, role: str, ranks: Sequence[int]
    ) -> RoundOutput:
        """Makes the round's folders and routes its streams. `ranks` holds the global rank of each local rank."""
        files = None
        if self.logs is not None:
            path = os.path.join(self.logs.run_folder(job_id, run), f"round_{round}")
            files = _RoundFiles(self.logs, path, ranks)
            await self.logs.make([path, *files.rank_paths])
        streams, scheduler = {}, ReadScheduler(self._console.say)
        for local_rank, rank in enumerate(ranks):
            prefix = self._prefix.safe_substitute(role_name=role, rank=rank, local_rank=local_rank)
            for which in _NAMES:
                streams[local_rank, which] = self._route(
                    scheduler, local_rank, which, os.fsencode(prefix), files
                )
        return RoundOutput(streams, files)

    @contextlib.contextmanager
    def threads_held(self) -> Iterator[None]:
        """Keeps the writers' threads, since the workers may leave no room to start one later."""
        writers = {self._console.stdout.writer, self._console.stderr.writer}
        with contextlib.ExitStack() as stack:
            for writer in writers | ({self.logs.writer} if self.logs else set()):
                stack.enter_context(writer.thread_held())
            yield

    def close(self, timeout_s: float) -> None:
        """Blocks until the logs are written, or their folder has been silent for `timeout_s`."""
        if self.logs is not None:
            self.logs.close(timeout_s)

    def _route(
        self, scheduler: ReadScheduler, local_rank: int, which: Std, prefix: bytes, files: _RoundFiles | None
    ) -> Stream:
        specs = self._specs
        teed = which in streams_of(specs.tee, local_rank)
        redirected = files is not None and which in streams_of(specs.redirects, local_rank)
        selected = not specs.local_ranks_filter or local_rank in specs.local_ranks_filter
        shown = selected and (teed or not redirected)
        # Whoever names a log folder and no streams expects to find logs in it.
        saved = teed or redirected or bool(specs.log_dir and not specs.redirects and not specs.tee)
        destination = self._console.stdout if which is Std.OUT else self._console.stderr

        stream = Stream(scheduler, destination.fd if destination.is_terminal and shown and not teed else None)
        if shown:
            shown_prefix = prefix if teed or self._always_prefixes else b""
            stream.sinks.append(ConsoleLines(destination, shown_prefix, stream.is_paused))
        if files is not None and saved:
            stream.sinks.append(files.stream_log(local_rank, which))
        if files is not None and self._needles[which]:
            stream.sinks.append(MatchingLines(files.filtered_log(which), self._needles[which], prefix))
        return stream


class RoundOutput:
    def __init__(self, streams: dict[tuple[int, Std], Stream], files: _RoundFiles | None) -> None:
        self._streams = streams
        self._files = files

    @property
    def folder(self) -> str | None:
        """Returns the folder's path, or None if the job keeps no files or the folder is unusable."""
        return self._files.logs.if_usable(self._files.path) if self._files else None

    def rank_folder(self, local_rank: int) -> str | None:
        """Returns the folder's path, or None if the job keeps no files or the folder is unusable."""
        return self._files.logs.if_usable(self._files.rank_paths[local_rank]) if self._files else None

    def child_fds(self, local_rank: int) -> tuple[int, int]:
        """Returns descriptors for the worker's stdout and stderr. The caller closes them after the spawn."""
        stdout_fd = self._streams[local_rank, Std.OUT].connect()
        try:
            return stdout_fd, self._streams[local_rank, Std.ERR].connect()
        except OSError:
            os.close(stdout_fd)
            raise

    def tap(self, local_rank: int, which: Std, listener: Callable[[bytes], None]) -> None:
        self._streams[local_rank, which].tap(listener)

    def append_to_stderr_log(self, local_rank: int, text: str) -> None:
        """Logs what a dead worker wrote elsewhere, and would have written there without elaunch."""
        if text:
            stream = self._streams[local_rank, Std.ERR]
            stream.catch_up()
            for sink in stream.sinks:
                if isinstance(sink, LogFile):
                    sink.feed(text.encode())

    def stderr_tail(self, local_rank: int) -> str:
        """Returns the end of the worker's stderr, with whatever is still in its pipe."""
        return self._streams[local_rank, Std.ERR].tail()

    def last_output_at(self, local_rank: int) -> float | None:
        """Returns when the worker last wrote to either stream, by time.monotonic()."""
        times = [self._streams[local_rank, which].last_output_at() for which in _NAMES]
        return max((time for time in times if time is not None), default=None)

    def catch_up(self) -> None:
        for stream in self._streams.values():
            stream.catch_up()

    def detach(self) -> dict[int, list[Sink]]:
        """Gives up the descriptors that some process can still write to, each with its sinks. Call `close` next."""
        return {fd: list(stream.sinks) for stream in self._streams.values() for fd in stream.detach()}

    async def close(self) -> None:
        """Takes what the pipes hold, without waiting for their end. Call it once the workers are dead."""
        for stream in self._streams.values():
            stream.close()
            await asyncio.sleep(0)  # hundreds of full pipes take seconds
        if self._files is not None:
            self._files.close()


class _RoundFiles:
    def __init__(self, logs: LogFolder, path: str, ranks: Sequence[int]) -> None:
        self.logs = logs
        self.path = path
        self.rank_paths = [os.path.join(path, f"rank_{rank}") for rank in ranks]
        self._ranks = ranks
        self._filtered: dict[Std, LogFile] = {}

    def stream_log(self, local_rank: int, which: Std) -> LogFile:
        return LogFile(self.logs, os.path.join(self.rank_paths[local_rank], f"{_NAMES[which]}.log"))

    def filtered_log(self, which: Std) -> LogFile:
        if which not in self._filtered:
            name = f"filtered_{_NAMES[which]}_ranks_{self._ranks[0]}-{self._ranks[-1]}.log"
            self._filtered[which] = LogFile(self.logs, os.path.join(self.path, name))
        return self._filtered[which]

    def close(self) -> None:
        while self._filtered:
            self._filtered.popitem()[1].close()


def _temporary_folder() -> str:
    try:
        return tempfile.mkdtemp(prefix="elaunch_")
    except OSError as error:
        raise ConfigError(
            f"cannot make a temporary log folder ({error.strerror}): give --log-dir a writable folder"
        ) from None
