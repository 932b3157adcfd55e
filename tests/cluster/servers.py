"""The chart's values for each server that the tests can put in a pod, and how to give it work."""

import os
from pathlib import Path

import httpx

from tests.real import vllm
from tests.support.waiting import need

_STAND_IN_FILE = "/opt/vllm-watchdog/lib/python3*/site-packages/vllm_watchdog/commands/demo/stand_in.py"


def image():
    name = os.environ.get("WATCHDOG_IMAGE", "")
    need(name, "needs WATCHDOG_IMAGE=NAME:TAG, built from the Dockerfile, that the cluster can pull")
    repository, _, tag = name.rpartition(":")
    return {"repository": repository, "tag": tag}


class StandIn:
    """It is in the watchdog's image, so it runs on any cluster."""

    def values(self, prelude=""):
        start = f'ln -sf {_STAND_IN_FILE} /faults/vllm; {prelude} exec python3 /faults/vllm serve "$@"'
        return {
            "image": image(),
            "command": ["bash", "-c", start, "bash"],
            "args": ["--faults=/faults", "--tensor-parallel-size=2"],
            "volumes": [{"name": "faults", "emptyDir": {}}],
            "volumeMounts": [{"name": "faults", "mountPath": "/faults"}],
        }

    def ask(self, url, seconds):
        httpx.post(f"{url}/generate?tokens=8", trust_env=False, timeout=seconds).raise_for_status()


class NodeVllm:
    """The vLLM of tests/real/install.sh, mounted with this machine's programs. The one node must be this machine."""

    def values(self):
        program, model = vllm.program("vllm").resolve(), vllm.MODEL.resolve()
        python = (program.parent / "python").resolve().parents[1]
        folders = {Path("/usr"), Path("/etc/alternatives"), python, program.parents[1], model, vllm.FAULT_CODE}
        named = {f"node-{number}": str(folder) for number, folder in enumerate(sorted(folders))}
        environ = vllm.vllm_environ(Path(os.environ.get("TMPDIR", "/tmp"))) | {"FAULTS": "/faults"}
        environ |= {name: f"/cache/{name}" for name, value in environ.items() if value.startswith(str(vllm.RIG))}
        return {
            "image": image(),
            "command": [str(program), "serve"],
            "model": str(model),
            "args": [*map(str, vllm.vllm_command(8000)[3:]), "--host=0.0.0.0"],
            "env": [{"name": name, "value": value} for name, value in environ.items()],
            "volumes": [
                {"name": "faults", "emptyDir": {}},
                *({"name": name, "hostPath": {"path": path}} for name, path in named.items()),
            ],
            "volumeMounts": [
                {"name": "faults", "mountPath": "/faults"},
                *({"name": name, "mountPath": path, "readOnly": True} for name, path in named.items()),
            ],
        }

    def ask(self, url, seconds):
        vllm.Client(url.rpartition(":")[2]).complete(timeout=seconds).raise_for_status()


def chosen_server():
    return {"stand-in": StandIn, "node": NodeVllm}[os.environ.get("CLUSTER_VLLM", "stand-in")]()
