"""A namespace of the test's own, in whichever cluster the kubeconfig names."""

import json
import secrets
import subprocess

import yaml

from tests.support.programs import Program
from tests.support.waiting import wait_for


class Namespace:
    def __init__(self, folder, level="privileged"):
        self.folder = folder
        self.name = f"watchdog-test-{secrets.token_hex(3)}"
        self.kubectl("create", "namespace", self.name)
        self.kubectl("label", "namespace", self.name, f"pod-security.kubernetes.io/enforce={level}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # The pods are waited for, since the next test needs their cores.
        self.kubectl("delete", "deployments,daemonsets", "--all", "--cascade=orphan")
        self.kubectl("delete", "replicasets", "--all", "--cascade=orphan")
        self.kubectl("delete", "pods", "--all", "--grace-period=1")
        self.kubectl("delete", "namespace", self.name, "--wait=false")

    def run(self, program, *arguments, stdin=None):
        argv = [program, "--namespace", self.name, *map(str, arguments)]
        done = subprocess.run(argv, input=stdin, capture_output=True, text=True, errors="replace", timeout=180)
        assert done.returncode == 0, f"{argv}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def kubectl(self, *arguments, stdin=None):
        return self.run("kubectl", *arguments, stdin=stdin)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output", "json"))

    def apply(self, *objects):
        self.kubectl("apply", "--filename", "-", stdin=yaml.safe_dump_all(objects))

    def background(self, *arguments):
        return Program(["kubectl", "--namespace", self.name, *arguments], self.folder / f"{secrets.token_hex(3)}.log")

    def first_pod(self, selector):
        pods = wait_for(lambda: self.get("pods", "--selector", selector)["items"], lambda: self.kubectl("events"))
        return pods[0]["metadata"]["name"]
