"""A node agent. It finds every server in sight, so it starts only under `in_private`."""

import copy
import os

from tests.support.programs import Watchdog
from tests.support.waiting import wait_for
from vllm_watchdog.diagnosis.tracking.exits import SETTLE_SECONDS


def shortened(wait, folder):
    """The environment of an agent that drops a gone server soon, but only once its exit has been judged."""
    (folder / "sitecustomize.py").write_text(f"import vllm_watchdog.node.agent as a\na.{wait} = {3 * SETTLE_SECONDS}")
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}


class NodeRoutes:
    """Added to anything that has a watchdog's methods."""

    def servers(self):
        return self.get("/servers").raise_for_status().json()

    def listed(self, **fields):
        def find():
            return next((each for each in self.servers() if fields.items() <= each.items()), None)

        return wait_for(find, lambda: f"a server with {fields} in {self.servers()}\n{self.output()[-3000:]}")

    def watcher_of(self, **fields):
        """It has the methods of a watchdog of that server alone."""
        view = copy.copy(self)
        view.id = self.listed(**fields)["id"]
        view.url = f"{self.url}/servers/{view.id}"
        return view


class NodeAgent(NodeRoutes, Watchdog):
    mode = "node"

    def __init__(self, folder, *options, **arguments):
        assert os.environ.get("IS_PRIVATE")
        super().__init__(folder, *options, **arguments)
