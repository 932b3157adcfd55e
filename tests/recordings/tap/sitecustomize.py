"""Copies every step of a watcher to a file in $TAP_FOLDER. Python loads it at start-up, through PYTHONPATH.

Each server's loop gets a file: a line with its limits, then a line for each step. With $DENSE, every process is also
sampled each second. Those spare samples go only to the file, for a later diagnosis that asks at other moments.
"""

import os
import sys
import threading
import time
import weakref

SPARE_SAMPLE_INTERVAL = 1.0


class Tap:
    def __init__(self, limits):
        self.processes = ()
        self._spares = []
        os.makedirs(os.environ["TAP_FOLDER"], exist_ok=True)
        self._path = os.path.join(os.environ["TAP_FOLDER"], f"{time.time_ns()}.jsonl")
        self._write(limits=to_json(limits))
        if os.environ.get("DENSE"):
            threading.Thread(target=keep_sampling, args=(weakref.ref(self), self._spares), daemon=True).start()

    def note(self, tick, outcome):
        self.processes = tuple(outcome.sampled_at)
        spares = b",".join(to_json(self._spares.pop(0)) for _ in range(len(self._spares)))
        server = b"%d" % outcome.life.pid if outcome.life else b"null"
        self._write(tick=to_json(tick), spares=b"[%s]" % spares, verdict=to_json(outcome.verdict), server=server)

    def _write(self, **fields):
        with open(self._path, "ab") as file:
            file.write(b"{%s}\n" % b",".join(b'"%s":%s' % (name.encode(), value) for name, value in fields.items()))


def keep_sampling(tap, spares):
    collector = StackCollector(PySpy())
    while tap():
        began = time.monotonic()
        collector.ask(getattr(tap(), "processes", ()))
        spares.extend([each for each in collector.collect() if isinstance(each, Stack)])
        time.sleep(max(0.2, began + SPARE_SAMPLE_INTERVAL - time.monotonic()))


def record_and_tap(recorder, tick, outcome):
    record(recorder, tick, outcome)
    if recorder not in taps:
        taps[recorder] = Tap(recorder.recording().limits)
    taps[recorder].note(tick, outcome)


# The supervisor and, under `run`, vLLM have the same environment.
if any(word.startswith("vllm_watchdog.commands.") for word in sys.orig_argv):
    from vllm_collectors.observations import Stack
    from vllm_collectors.stacks.pyspy import PySpy
    from vllm_collectors.stacks.sampler import StackCollector
    from vllm_watchdog.evidence.recorder import Recorder
    from vllm_watchdog.plumbing.codec import to_json

    taps = weakref.WeakKeyDictionary()
    record, Recorder.record = Recorder.record, record_and_tap
