"""Asks the CUDA driver in each rank for a core dump, which names the kernel that is stuck."""

import time
from collections.abc import Callable, Iterator, Sequence

from vllm_collectors.devices.core_dump_setup import CoreDumpSetup
from vllm_collectors.devices.pipes import PipeError, poke
from vllm_collectors.observations import Absence, Attachment, Life, Problem, ProcessTable, Runtime
from vllm_collectors.processes.table import Invocation

PATIENCE_SECONDS = 60.0
_SETTLED_AFTER = 3.0
_HOW_TO_READ = """
The dumps are not in this bundle. They can hold device memory, and so prompts and outputs: share them with care.
The paths are as vLLM sees them, so copy the files out of its container before that is replaced.
To read the stuck kernel's name, with or without a GPU:

    cuda-gdb -batch -ex 'target cudacore FILE' -ex 'info cuda kernels'
"""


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
        self._ranks: list[Life] = []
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
        if invocation and invocation.life == table.life and [rank.life for rank in ranks] != self._ranks:
            self._setups = [CoreDumpSetup(rank, invocation.environ) for rank in ranks]
            self._ranks, self._failure = [rank.life for rank in ranks], None
        elif not ranks:
            self._setups, self._ranks = [], []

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
