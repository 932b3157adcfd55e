"""Asks the CUDA driver in each rank for a core dump, which names the kernel that is stuck."""

import glob
import os
import re
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from vllm_collectors.devices.pipes import PipeError, is_pipe, poke
from vllm_collectors.observations import Absence, Attachment, Life, Problem, Process, ProcessTable, Runtime
from vllm_collectors.processes.table import Invocation
from vllm_collectors.system import procfs
from vllm_collectors.system.server_files import ServerFiles

_TRIGGER = "CUDA_ENABLE_USER_TRIGGERED_COREDUMP"
_FLAGS = "CUDA_COREDUMP_GENERATION_FLAGS"
_DEFAULT_PIPES = ("corepipe.cuda.%h.%p", "corepipe_%h_%p")  # as documented, and as some drivers name it
_DEFAULT_FILE = "core_%t_%h_%p.nvcudmp"
_MAX_MATCHES = 256
PATIENCE_SECONDS = 60.0
_SETTLED_AFTER = 3.0
_HOW_TO_READ = """
The dumps are not in this bundle. They can hold device memory, and so prompts and outputs: share them with care.
The paths are as vLLM sees them, so copy the files out of its container before that is replaced.
To read the stuck kernel's name, with or without a GPU:

    cuda-gdb -batch -ex 'target cudacore FILE' -ex 'info cuda kernels'
"""


class CoreDumpSetup:
    """How one rank was set up for dumps: whether it may be asked, where its pipe is and where a dump goes."""

    def __init__(self, rank: Process, inherited: Mapping[str, str]) -> None:
        self.rank = rank
        # Taking a title wipes a process's own variables. They were then those of the server.
        own = procfs.environ(rank.pid)
        self._environ = own if _TRIGGER in own else inherited
        self._file = self._environ.get("CUDA_COREDUMP_FILE") or _DEFAULT_FILE
        self._files = ServerFiles(rank.life)

    def refusal(self) -> str | None:
        """Why it must not be asked, and what to do."""
        flags = [flag.strip() for flag in self._environ.get(_FLAGS, "").split(",")]
        if self._environ.get(_TRIGGER) != "1":
            return f"vLLM is not known to have {_TRIGGER}=1. Start it with that, and with skip_abort in {_FLAGS}."
        if "skip_abort" not in flags:
            return f"a dump would end the rank. Start vLLM with skip_abort in {_FLAGS}."
        if "CUDA_MPS_PIPE_DIRECTORY" in self._environ:
            return "under MPS a dump makes every other client fail. Run without MPS, or without --cuda-core-dump."
        return None

    def pipe(self) -> str | None:
        chosen = self._environ.get("CUDA_COREDUMP_PIPE")
        paths = [path for template in ([chosen] if chosen else _DEFAULT_PIPES) for path in self._matches(template)]
        # An earlier server with the same pid may have left one with an earlier time in its name.
        return max(filter(is_pipe, paths), default=None)

    def destination(self) -> str:
        """Where a dump goes, as the rank sees it. TIME stands for the moment of the dump, in Unix seconds."""
        if self._file.startswith("|"):
            return "the command in CUDA_COREDUMP_FILE"
        name = self._filled(self._file).replace("%t", "TIME")
        return os.path.join(procfs.link(self.rank.pid, "cwd") or "", name)

    def written_since(self, since: float) -> tuple[tuple[str, int], ...]:
        """Each dump, with its size."""
        paths = (path for path in self._matches(self._file) if self._files.is_newer(path, since))
        try:
            return tuple((path, os.lstat(path).st_size) for path in paths)
        except OSError:
            return ()

    def _filled(self, template: str) -> str:
        values = {"%p": str(self.rank.own_pid or self.rank.pid), "%h": self._host_name()}
        return re.sub("%[ph]", lambda found: values[found[0]], template)

    def _matches(self, template: str) -> list[str]:
        pattern = glob.escape(self._files.path(self._filled(template))).replace("%t", "[0-9]*")
        return sorted(glob.glob(pattern))[-_MAX_MATCHES:]

    def _host_name(self) -> str:
        """The rank's host name. Never a wildcard, which in a shared folder could match another pod's pipe."""
        if procfs.link(self.rank.pid, "ns/uts") == procfs.link(os.getpid(), "ns/uts"):
            return socket.gethostname()
        path = self._files.path("/etc/hostname")
        return self._environ.get("HOSTNAME") or (
            self._files.tail(path).strip() if self._files.is_newer(path, 0) else ""
        )


class CoreDumpCollector:
    name = "core_dump"
    interval = 2.0
    deadline = PATIENCE_SECONDS + 15.0

    def __init__(self, table: Callable[[], ProcessTable], invocation: Callable[[], Invocation | None]) -> None:
        self._table = table
        self._invocation = invocation
        self._asked: tuple[Life | None, float] | None = None
        self._served: tuple[Life | None, float] | None = None
        self._spared: frozenset[int] = frozenset()
        self._setups: list[CoreDumpSetup] = []
        self._failure: Problem | None = None

    def ask(self, spared: frozenset[int] = frozenset()) -> None:
        """Has the next call ask for dumps. One pauses a rank, so the pids that still serve are spared."""
        self._spared = spared
        self._asked = self._table().life, time.monotonic()

    @property
    def is_busy(self) -> bool:
        """Whether a dump may still be being written. That ends in time even if this collector hangs."""
        asked = self._asked
        return asked is not None and asked != self._served and time.monotonic() - asked[1] < PATIENCE_SECONDS

    def collect(self) -> Iterator[Attachment | Problem | Absence]:
        asked, table = self._asked, self._table()
        self._follow(table)
        if asked and asked != self._served:
            try:
                if asked[0] == table.life:
                    yield from self._dump()
            finally:
                self._served = asked
        if refusal := next(filter(None, (setup.refusal() for setup in self._setups)), None):
            yield Problem(text=f"--cuda-core-dump will ask for nothing: {refusal}")
        elif self._failure:
            yield self._failure
        elif not self._setups:
            yield Absence(text="No rank is known to use CUDA.")

    def _follow(self, table: ProcessTable) -> None:
        ranks, invocation = [each for each in table.model_runners() if each.runtime is Runtime.CUDA], self._invocation()
        has_changed = [rank.life for rank in ranks] != [setup.rank.life for setup in self._setups]
        if invocation and invocation.life == table.life and has_changed:
            self._setups, self._failure = [CoreDumpSetup(rank, invocation.environ) for rank in ranks], None
        elif not ranks:
            self._setups = []

    def _dump(self) -> Iterator[Attachment]:
        since, lines, dumping = time.time() - 1, [], {}
        self._failure = None
        for setup in (each for each in self._setups if each.rank.pid not in self._spared):
            who = f"Process {setup.rank.pid}" + ("" if setup.rank.rank is None else f" (rank {setup.rank.rank})")
            pipe = setup.pipe()
            if refusal := setup.refusal() or self._poke(pipe, is_taken=pipe in dumping):
                lines.append(f"{who} was not asked for a CUDA core dump: {refusal}")
            else:
                lines.append(f"{who} was asked for a CUDA core dump, which goes to {setup.destination()}")
                dumping[pipe] = setup
        text = "\n".join(lines) or "No CUDA core dump was asked for: no stalled rank here is known to use CUDA."
        yield Attachment(name="cuda-core-dump.txt", text=f"{text}\n{_HOW_TO_READ}" if dumping else text)
        self._await(list(dumping.values()), since)

    def _poke(self, pipe: str | None, *, is_taken: bool) -> str | None:
        if is_taken:
            return "it shares its pipe with another rank. Put %p in CUDA_COREDUMP_PIPE."
        try:
            poke(pipe or "")
        except PipeError as error:
            self._failure = Problem(text=f"A rank could not be asked for a CUDA core dump: {error}")
            return str(error)
        return None

    def _await(self, setups: Sequence[CoreDumpSetup], since: float) -> None:
        """Waits until every dump exists and has stopped growing."""
        sizes, changed_at = None, time.monotonic()
        while setups and self.is_busy:
            latest = [setup.written_since(since) for setup in setups]
            if latest != sizes:
                sizes, changed_at = latest, time.monotonic()
            elif all(latest) and time.monotonic() - changed_at >= _SETTLED_AFTER:
                return
            time.sleep(0.25)
