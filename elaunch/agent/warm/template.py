"""The agent's end of a template process."""

import os
from collections.abc import Sequence

from elaunch import linux
from elaunch.agent.host import Host
from elaunch.agent.processes.context import ProcessContext
from elaunch.agent.processes.keeper import SpawnError
from elaunch.agent.processes.program import BOOTSTRAP
from elaunch.agent.warm.forking import ForkChannel, Parent, TemplateError
from elaunch.agent.warm.idle_forks import IdleForks
from elaunch.agent.warm.imports import Imports
from elaunch.agent.warm.variables import per_worker_names
from elaunch.threads import within
from elaunch.worker.template.forks import wire

IMPORT_TIMEOUT_S = 300.0  # for one module with all that it imports, perhaps from a slow file system

_START_TIMEOUT_S = 60.0
_LOG_TAIL_BYTES = 4096


class Template(Parent):
    leads_a_group = True

    def __init__(self, host: Host) -> None:
        super().__init__(host.keeper, "the template", ForkChannel())
        self.loaded: Imports = {}
        self.has_unknown_libraries = False  # Their native code may have read any file.
        self.idle_forks = IdleForks(host.keeper, self.channel)
        self._host = host

    @classmethod
    async def start(cls, host: Host, forced: Sequence[str], are_arguments_changed: bool) -> "Template":
        """Starts a template that has imported nothing yet."""
        template, per_worker = cls(host), per_worker_names(host)
        environment = {name: value for name, value in host.environment.items() if name not in per_worker}
        cpus = min(host.cpu_sets, key=len)  # libraries size their thread pools as they load
        log = linux.memfd_create("template log")
        try:
            with open(os.devnull) as nothing:
                template.pid = await host.keeper.spawn(
                    [*host.program.interpreter, BOOTSTRAP, "--template"],
                    environment,
                    [nothing.fileno(), log, log, template.channel.theirs],
                    cpus=cpus,
                    spared=True,
                )
            template.channel.send(
                {
                    "arguments": host.program.arguments_of(0),
                    "arguments_vary": are_arguments_changed
                    or bool(host.group.spec.restart_args)
                    or host.program.arguments_of(0) != host.program.arguments_of(1),
                    "per_worker": list(per_worker),
                    "forced": list(forced),
                    "devices": host.device_variables[0],
                }
            )
            kind, detail = await within(template.channel.receive(), _START_TIMEOUT_S)
            if kind != "ready":
                raise TemplateError(detail)
        except BaseException as error:
            template.end()
            if isinstance(error, OSError | SpawnError):
                why = _last_line(log) or str(error) or "it hangs"
                raise TemplateError(f"the template cannot start ({why})") from None
            raise
        finally:
            os.close(log)
        return template

    async def successor(
        self, imports: Imports, cold: dict[str, str], suspects: set[str], in_a_hurry: bool
    ) -> "Template | None":
        """Returns a fork that also holds these modules, or None if some proved unsafe, which are then added to `cold`.

        It may be killed from outside, so a module is blamed for its death only if it is among the `suspects` already.
        """
        successor, importing = Template(self._host), ""
        try:
            self.channel.send(("grow", imports, list(cold), in_a_hurry), [successor.channel.theirs])
            while True:
                match await within(successor.channel.receive(), IMPORT_TIMEOUT_S):
                    case "forked", pid:
                        successor.pid = pid
                    case "importing", name:
                        importing = name
                    case "cold", name, reason:
                        cold[name] = reason
                    case "ready", loaded, has_unknown_libraries:
                        if not await successor.claim(successor.pid):
                            raise TemplateError("the template has died")
                        successor.loaded = {n: self.loaded.get(n, imports.get(n, {})) for n in loaded}
                        successor.has_unknown_libraries = has_unknown_libraries
                        return successor
                    case "unfit", reason:
                        raise TemplateError(reason)
                    case _:
                        break
        except OSError as error:
            hangs = isinstance(error, TimeoutError)
            if not importing or not await self._host.keeper.claim(self.pid, spared=True):
                successor.end()
                raise TemplateError(f"the template {'hangs' if hangs else 'has died'}") from None
            if hangs or importing in suspects:
                cold[importing] = f"{'hangs' if hangs else 'ends'} the template at import"
            suspects.add(importing)
        except BaseException:
            successor.end()
            raise
        successor.end()
        return None

    async def start_workers(self, context: ProcessContext) -> None:
        """Forks the workers that have no process yet."""
        with self._naming_errors():
            await self.idle_forks.start_workers(context)
        workers = [worker for worker in context.workers if worker.pid is None]
        for first in range(0, len(workers), wire.MAX_FDS):
            await self.fork(context, workers[first : first + wire.MAX_FDS], ("fork",))

    def end(self) -> None:
        self.idle_forks.end()
        super().end()


def _last_line(fd: int) -> str:
    tail = os.pread(fd, _LOG_TAIL_BYTES, max(0, os.fstat(fd).st_size - _LOG_TAIL_BYTES))
    return tail.decode(errors="replace").strip().rpartition("\n")[2][:200]
