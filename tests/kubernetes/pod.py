import subprocess

from tests.support.waiting import wait_for
from vllm_collectors.kubernetes.pods import PodPlace
from vllm_collectors.observations import Life, Problem, Process, ProcessTable
from vllm_collectors.system import clock, procfs


class Container:
    """A real process for each life, since a life's start and end are read from /proc."""

    def __enter__(self):
        self.start()
        self.followed = self.life
        return self

    def __exit__(self, *_):
        self.end()

    def start(self):
        self._process = subprocess.Popen(["sleep", "600"])
        self.life = Life(self._process.pid, procfs.stat(self._process.pid).start_ticks)

    def end(self):
        self._process.kill()
        self._process.wait(30)

    def table(self):
        processes = (Process(pid=self.life.pid),) if self._process.returncode is None else ()
        return ProcessTable(at=clock.now(), life=self.life, processes=processes)


class Calls:
    """Calls a collector as its runner would, on the test's thread."""

    def __init__(self, collector):
        self.collector, self.items, self.problem = collector, [], None
        self.place = None

    def call(self):
        found = list(self.collector.collect())
        self.items += [each for each in found if not isinstance(each, Problem | PodPlace)]
        self.place = next((each for each in found if isinstance(each, PodPlace)), self.place)
        self.problem = next((each.text for each in found if isinstance(each, Problem)), None)

    def until(self, condition):
        return wait_for(lambda: self.call() or condition(), lambda: f"more than {self.items[-5:]}, {self.problem}")
