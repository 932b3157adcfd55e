"""What each process computes on, by the vendor's driver library that it has loaded."""

import re
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from vllm_collectors.observations import Life, Runtime
from vllm_collectors.retries import BackOff
from vllm_collectors.system import procfs

# The first that is loaded wins: other libraries load Level Zero just to look for devices.
_DRIVERS = {
    b"libcuda": Runtime.CUDA,
    b"libamdhip64": Runtime.HIP,
    b"libSynapse": Runtime.SYNAPSE,
    b"libascendcl": Runtime.ASCEND,
    b"libtpu": Runtime.TPU,
    b"libnrt": Runtime.NEURON,
    b"libze_loader": Runtime.LEVEL_ZERO,
}
# A wheel may add a hash to the name. A stub only lets a program link.
_DRIVER = re.compile(rb"/(%b)(?:-[0-9a-f]{8})?\.so[.\d]*(?: \(deleted\))?\n" % b"|".join(_DRIVERS))
_STUB_FOLDER = b"/stubs"
_MAX_MAPS_BYTES = 16 << 20
_GROWTH_BYTES = 16 << 20


def read_maps(pid: int) -> bytes | None:
    """Its memory map. This waits for the process's memory lock, which a thread in state D may hold for good."""
    return procfs.read(pid, "maps", _MAX_MAPS_BYTES) or None


def runtime_in(maps: bytes) -> Runtime:
    loaded = {found[1] for found in _DRIVER.finditer(maps) if not maps.endswith(_STUB_FOLDER, 0, found.start())}
    return next((runtime for name, runtime in _DRIVERS.items() if name in loaded), Runtime.CPU)


@dataclass(slots=True)
class _Look:
    runtime: Runtime | None = None
    at: float = 0.0
    rss: int = 0
    pause: float = 0.0
    back_off: BackOff = field(default_factory=lambda: BackOff(2.0, 60.0))
    is_in_flight: bool = False


class Runtimes:
    """Keeps each process's runtime. Each read has a thread of its own, so one that blocks delays no other."""

    def __init__(self) -> None:
        self._looks: dict[Life, _Look] = {}

    def keep_only(self, lives: Iterable[Life]) -> None:
        self._looks = {life: self._looks[life] for life in lives if life in self._looks}

    def of(self, life: Life, stat: procfs.Stat) -> Runtime | None:
        """The latest answer. A driver loads late in start-up, so a process that shows none is looked at again."""
        look, now = self._looks.setdefault(life, _Look()), time.monotonic()
        if stat.rss - look.rss > _GROWTH_BYTES:
            look.pause = min(look.pause, look.back_off.first)
            look.back_off.reset()
        is_due = now - look.at >= look.pause
        if is_due and look.runtime in (None, Runtime.CPU) and not look.is_in_flight and stat.state != "D":
            look.at, look.rss, look.pause, look.is_in_flight = now, stat.rss, look.back_off.next_pause(), True
            threading.Thread(target=_take, args=(look, life.pid), name="maps", daemon=True).start()
        return look.runtime


def _take(look: _Look, pid: int) -> None:
    if maps := read_maps(pid):
        look.runtime = runtime_in(maps)
    look.is_in_flight = False
