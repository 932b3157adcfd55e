"""What py-spy printed about one process at one moment, and the bounded store of such samples."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

from vllm_collectors.observations import MAX_THREADS, Frame, Thread
from vllm_collectors.topology import Topology
from vllm_collectors.vllm.arguments import ServerArguments
from vllm_collectors.vllm.title_parts import role_in
from vllm_watchdog.privacy.redaction import Redactor, secrets_in
from vllm_watchdog.verdict import Gap

MAIN_THREAD = "MainThread"
_MAX_PROCESSES = 2048
_MAX_FRAMES_IN_ALL = 500_000
_MAX_TITLE = 100
_SAMPLES_KEPT = 3
_CACHED_TEXTS = 4096


@dataclass(slots=True)
class Sample:
    """One dump of one process, not yet redacted."""

    pid: int | None = None
    command: str = ""
    parent: int | None = None
    parent_command: str = ""
    address: str = ""  # of its main thread, which tells equal pids on two nodes apart
    threads: list[Thread] = field(default_factory=list)

    def has(self, name: str, tid: int | None) -> bool:
        """Whether it has this thread already, which then begins another sample."""
        return any(each.name == name == MAIN_THREAD or (tid and each.tid == tid) for each in self.threads)

    def add(self, thread: Thread, address: str = "") -> None:
        if not thread.frames:
            return
        if thread.name == MAIN_THREAD or (thread.tid and thread.tid == self.pid):
            self.threads.insert(0, thread)
            self.address = address
        else:
            self.threads.append(thread)
        del self.threads[MAX_THREADS:]


@dataclass(frozen=True, slots=True, kw_only=True)
class DumpedProcess:
    """One process's latest dumps, redacted. Of its command line, only what it says about the server is kept."""

    source: str
    pid: int | None
    parent: int | None = None
    title: str = ""  # empty unless it is one of vLLM's
    serves_http: bool = False
    stated: tuple[Topology, ...] = ()  # by its command line and its parent's
    samples: tuple[tuple[Thread, ...], ...] = ()  # oldest first, each with its main thread first


class SampleStore:
    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._found: dict[tuple[str, object], DumpedProcess] = {}
        self._frames = 0
        self._problems: dict[str, str] = {}

    @property
    def gaps(self) -> list[Gap]:
        return [Gap(source, problem) for source, problem in self._problems.items()]

    def report(self, source: str, problem: str) -> None:
        self._problems.setdefault(source, problem)

    def add(self, source: str, sample: Sample) -> None:
        if not sample.threads:
            return
        argv, parent_argv = sample.command.split(), sample.parent_command.split()
        self._redactor.add_secrets(secrets_in(argv, {}) | secrets_in(parent_argv, {}))
        title = argv[0] if argv and len(argv[0]) <= _MAX_TITLE and role_in(argv[0]) else ""
        key = source, (sample.pid, title, sample.address) if sample.pid else (source, len(self._found))
        size = _size(tuple(sample.threads))
        is_one_too_many = key not in self._found and len(self._found) >= _MAX_PROCESSES
        if is_one_too_many or self._frames + size > _MAX_FRAMES_IN_ALL:
            self.report(source, "There are too many stacks, so some were left out. Pass only one server's dumps.")
            return
        known = self._found.get(key) or DumpedProcess(
            source=source,
            pid=sample.pid,
            parent=sample.parent,
            title=title,
            serves_http=ServerArguments(argv).launch().serves_http,
            stated=tuple(
                ServerArguments(each).launch().topology()
                for each in (argv, parent_argv)
                if each and not role_in(each[0])
            ),
        )
        samples = (*known.samples, tuple(sample.threads))
        self._frames += size - sum(map(_size, samples[:-_SAMPLES_KEPT]))
        self._found[key] = replace(known, samples=samples[-_SAMPLES_KEPT:])

    def processes(self) -> list[DumpedProcess]:
        """Each process with its dumps from all files, by their names' order. Redacts now that all secrets are known."""
        joined: dict[object, DumpedProcess] = {}
        for (_, identity), process in sorted(self._found.items(), key=lambda item: item[0][0]):
            known = joined.get(identity)
            joined[identity] = replace(known, samples=known.samples + process.samples) if known else process
        return list(self._redacted(list(joined.values())))

    def _redacted(self, processes: list[DumpedProcess]) -> Iterator[DumpedProcess]:
        clean = lru_cache(_CACHED_TEXTS)(self._redactor.line)

        def redacted(thread: Thread) -> Thread:
            frames = tuple(Frame(clean(frame.name), clean(frame.file), frame.line) for frame in thread.frames)
            leaf = thread.native_leaf and clean(thread.native_leaf)
            return replace(thread, name=clean(thread.name), frames=frames, native_leaf=leaf)

        for process in processes:
            samples = tuple(tuple(map(redacted, threads)) for threads in process.samples[-_SAMPLES_KEPT:])
            yield replace(process, title=clean(process.title), samples=samples)


def _size(threads: tuple[Thread, ...]) -> int:
    return sum(len(thread.frames) for thread in threads)
