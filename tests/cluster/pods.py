"""A pod with a server and the sidecar, reached as an operator would: through kubectl."""

import contextlib
import threading
import time
from pathlib import Path

import httpx
import yaml

from tests.cluster.servers import image
from tests.support.programs import Watchdog
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/vllm-watchdog"
SIDECAR = "vllm-watchdog"
SELECTOR = "vllm-watchdog/workload=vllm"


def install(namespace, server, **values):
    watchdog = {"image": image(), **values.get("watchdog", {})}
    values = {**values, "vllm": {**server.values(), **values.get("vllm", {})}, "watchdog": watchdog}
    namespace.run("helm", "install", "vllm", CHART, "--values", "-", stdin=yaml.safe_dump(values))
    return Pod(namespace, namespace.first_pod(SELECTOR), server)


class Pod(Watchdog):
    """It has a local watchdog's methods, through a forwarded port."""

    container = "vllm"

    def __init__(self, namespace, name, server):
        self.namespace, self.name, self._server = namespace, name, server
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
        threading.Thread(target=self.ask, daemon=True).start()
        return time.monotonic()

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
