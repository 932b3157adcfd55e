"""A pod with a server and the sidecar, reached as an operator would: through kubectl."""

import base64
import contextlib
import os
import threading
import time
from pathlib import Path

import httpx
import yaml

from tests.cluster.servers import image
from tests.recordings.recorded import TAP, Recorded, current_test
from tests.recordings.truth import Fault
from tests.support.programs import Watchdog, bundle_files
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/vllm-watchdog"
SIDECAR = "vllm-watchdog"
SELECTOR = "vllm-watchdog/workload=vllm"


def with_tap(namespace, values, owner):
    """The chart's values, with a ConfigMap that brings the tap into the pod of `owner`: vllm or node."""
    script = {"sitecustomize.py": (TAP / "sitecustomize.py").read_text()}
    namespace.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "tap"}, "data": script})
    variables = {"PYTHONPATH": "/tap", "TAP_FOLDER": "/tmp/tap", "DENSE": os.environ.get("DENSE", "")}
    watchdog = {"image": image(), **values.get("watchdog", {})}
    watchdog["env"] = [*watchdog.get("env", ()), *({"name": name, "value": variables[name]} for name in variables)]
    watchdog["volumeMounts"] = [*watchdog.get("volumeMounts", ()), {"name": "tap", "mountPath": "/tap"}]
    volumes = [*values[owner].get("volumes", ()), {"name": "tap", "configMap": {"name": "tap"}}]
    return {**values, "watchdog": watchdog, owner: {**values[owner], "volumes": volumes}}


def install(namespace, server, title=None, **values):
    values = with_tap(namespace, {**values, "vllm": {**server.values(), **values.get("vllm", {})}}, "vllm")
    namespace.run("helm", "install", "vllm", CHART, "--values", "-", stdin=yaml.safe_dump(values))
    return Pod(namespace, namespace.first_pod(SELECTOR), server, title)


class Pod(Recorded, Watchdog):
    """It has a local watchdog's methods, through a forwarded port."""

    container = "vllm"

    def __init__(self, namespace, name, server, title=None):
        self.namespace, self.name, self._server = namespace, name, server
        self.begin_recording(title or f"cluster-{current_test()}", namespace.folder)
        self._tapped = {}
        self.headers = {}
        self._client = httpx.Client(trust_env=False, timeout=30)
        self._forwards = contextlib.ExitStack()

    def __enter__(self):
        self.wait_until_serving()
        wait_for(lambda: "listening on" in self.output(), "the watchdog to listen")
        self.url = self._forward(20411)
        return self

    def __exit__(self, *_):
        self._forwards.close()
        self.save()

    def tapped(self):
        """With what it read before. The files go with their pod, so call it before deleting one."""
        with contextlib.suppress(AssertionError):  # the pod has gone, or has no tap
            archive = self.shell("cd /tmp/tap && tar --create --gzip * | base64", SIDECAR)
            self._tapped.update(bundle_files(base64.b64decode(archive)))
        return [self._tapped[name] for name in sorted(self._tapped)]

    def expect(self, kind, *, within, **culprit):
        """Notes, for a replay, a fault that the test is about to inject."""
        self.truth.faults.append(Fault(time.time(), within, {"kind": kind, **culprit}, lasts_until=time.time()))

    def wait_until_serving(self):
        wait_for(self.is_ready, lambda: f"a ready pod:\n{self.describe()}\n{self.log(self.container)[-3000:]}", 600)
        self.server_url = self._forward(8000)
        self._server.ask(self.server_url, 300)

    def _forward(self, port):
        forward = self._forwards.enter_context(self.namespace.background("port-forward", self.name, f":{port}"))
        return "http://" + forward.printed(r"Forwarding from (127\S+)")[1]

    def output(self):
        return self.log(SIDECAR)

    def log(self, container, *options):
        return self.namespace.kubectl("logs", self.name, "--container", container, *options)

    def describe(self):
        time.sleep(0.5)
        return self.namespace.kubectl("describe", "pod", self.name)

    def shell(self, script, container=None):
        container = container or self.container
        return self.namespace.kubectl("exec", self.name, "--container", container, "--", "sh", "-c", script)

    def state(self):
        time.sleep(0.5)  # it is polled, and each call starts kubectl
        return self.namespace.get("pod", self.name)["status"]

    def is_ready(self):
        return any(each["type"] == "Ready" and each["status"] == "True" for each in self.state().get("conditions", ()))

    def restarts(self):
        state = self.state()
        containers = [*state["containerStatuses"], *state.get("initContainerStatuses", ())]
        return {each["name"]: each["restartCount"] for each in containers}

    def shows_event(self, reason):
        def line():
            return next((line for line in self.describe().splitlines() if f" {reason} " in line), None)

        return wait_for(line, lambda: f"{reason} in:\n{self.describe()[-3000:]}")

    def pid_of(self, role, rank=None):
        def find():
            processes = self.status()["processes"]
            return next((each["pid"] for each in processes if (each["role"], each["rank"]) == (role, rank)), None)

        return wait_for(find, f"a process with the role {role}")

    def hang(self, order="sleep"):
        """Returns when the stuck request was sent."""
        self.shell(f"echo {order} >/faults/rank1")
        since = time.time()
        threading.Thread(target=self.ask, daemon=True).start()
        return since

    def ask(self):
        try:
            self._server.ask(self.server_url, 120)
        except httpx.HTTPError:
            return False
        return True

    @contextlib.contextmanager
    def load(self):
        done = threading.Event()

        def keep_asking():
            while not done.wait(0.3):
                self.ask()

        for _ in range(2):
            threading.Thread(target=keep_asking, daemon=True).start()
        try:
            yield
        finally:
            done.set()
