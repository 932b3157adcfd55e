"""Watchdogs that save their whole stream of observations, with what the test knows, in $RECORDINGS."""

import json
import os
import re
import sys
import time
from itertools import pairwise
from pathlib import Path

from tests.real.vllm import FAULT_CODE, RIG
from tests.recordings import recording
from tests.recordings.truth import Period, Said, Truth, first_with
from tests.support.node import NodeAgent
from tests.support.programs import Watchdog

ROOT = Path(__file__).parents[2]
TAP = Path(__file__).with_name("tap")
FOLDER = Path(os.environ.get("RECORDINGS", ROOT / ".tools/recordings"))
IS_DENSE = bool(os.environ.get("DENSE"))
LONGEST_STEP = 3.0  # a longer gap between steps is time in which the machine did not run the watchdog
STATE_SLACK = 3.0  # a replay may reach a state this much later than the run did


def current_test():
    """Such as `crashes-a_dead_worker_is_named-9`."""
    module, _, name = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0].partition("::")
    return re.sub(r"\W+", "-", f"{Path(module).stem}-{name}".replace("test_", "")).strip("-")


class Recorded:
    """Added to anything that has a watchdog's methods, and `tapped()`: the contents of the tap's files."""

    server_pids = None  # under `node`: one for each life of the server that this is a view of

    def begin_recording(self, title, scratch):
        self.truth, self._title, self._scratch, self._views = Truth(), title, scratch, {}

    def reaches(self, *states, **options):
        since = time.time()
        status = super().reaches(*states, **options)
        self.truth.periods.append(Period(since, time.time() + STATE_SLACK, shows=list(states)))
        return status

    def watcher_of(self, **fields):
        """A node agent saves a recording for each server that the test asks about."""
        view = super().watcher_of(**fields)
        earlier = self._views.get(view.id)
        view.truth = earlier.truth if earlier else Truth()
        view.server_pids = {self.listed(**fields)["pid"], *(earlier.server_pids if earlier else ())}
        self._views[view.id] = view
        return view

    def streams(self):
        # The last line may be half written.
        streams = [[json.loads(line) for line in data.split(b"\n")[:-1]] for data in self.tapped()]
        pids = self.server_pids
        return [each for each in streams if any(pids is None or step["server"] in pids for step in each[1:])]

    def seconds_until(self, fields, since):
        """How long it watched before it reported such an incident, by its own steps and not by the test's polling."""
        lines = [line for stream in self.streams() for line in stream[1:]]
        steps = [Said.from_verdict(line["tick"]["now"], line["verdict"]) for line in lines]
        named = first_with(fields, steps, since)
        assert named, f"none of the {len(steps)} tapped steps has {fields}"
        times = [since, *(step.at for step in steps if since < step.at <= named.at)]
        return sum(min(later - earlier, LONGEST_STEP) for earlier, later in pairwise(times))

    def save(self):
        paths = {self._scratch: "/run/test", FAULT_CODE: "/opt/faults", ROOT: "/opt/checkout", RIG: "/opt/rig"}
        paths |= {self._scratch.parent: "/run/tests", sys.base_prefix: "/usr/local"}  # a server may serve many tests
        short_paths = {str(long): short for long, short in paths.items()}
        servers = {f"{self._title}-{number}": view for number, view in enumerate(self._views.values(), 1)}
        for title, each in (servers or {self._title: self}).items():
            if streams := each.streams():
                recording.save(FOLDER / f"{title}.jsonl.xz", each.truth, streams, short_paths)


class RecordedWatchdog(Recorded, Watchdog):
    def __init__(self, folder, *options, title=None, env=None, **arguments):
        self.begin_recording(title or f"{current_test()}-{folder.name}".removesuffix("-watchdog"), folder.parent)
        self._tap_folder = folder / f"tap-{time.time_ns()}"
        path = os.pathsep.join(filter(None, [str(TAP), {**os.environ, **(env or {})}.get("PYTHONPATH")]))
        env = {**(env or {}), "PYTHONPATH": path, "TAP_FOLDER": str(self._tap_folder)}
        super().__init__(folder, *options, env=env, **arguments)

    def __exit__(self, *_):
        super().__exit__()
        self.save()

    def tapped(self):
        return [path.read_bytes() for path in sorted(self._tap_folder.glob("*"))]


class RecordedAgent(RecordedWatchdog, NodeAgent):
    pass
