"""Runs a test where it sees no process but its own, and no network but loopback."""

import functools
import inspect
import os
import subprocess
import sys

import pytest

from tests.support.waiting import need_namespace, need_program

_NAMESPACES = ("--net", "--pid", "--fork", "--kill-child", "--mount-proc")
# The shell stays, to reap orphans.
PRIVATELY = ("unshare", *_NAMESPACES, "sh", "-c", 'ip link set lo up && "$@"; exit', "sh")


def in_private(test):
    """The test is collected again inside. Its fixtures are also set up outside, so they must start nothing."""
    if os.environ.get("IS_PRIVATE"):
        return test

    @functools.wraps(test)
    def run_again(request, tmp_path_factory, **_):
        need_namespace(*_NAMESPACES)
        need_program("ip")
        folder = tmp_path_factory.mktemp("p") / "t"  # short, for the paths of Unix sockets
        again = [sys.executable, "-m", "pytest", "-m", "", "-qs", "--tb=short", "-p", "no:cacheprovider"]
        environ = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        command = [*PRIVATELY, *again, f"--basetemp={folder}", request.node.nodeid]
        done = subprocess.run(command, env={**environ, "IS_PRIVATE": "1"}, cwd=request.config.rootpath)
        assert done.returncode == 0, "it failed in its namespaces: see its output"

    names = dict.fromkeys([*inspect.signature(test).parameters, "request", "tmp_path_factory"])
    run_again.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names])
    return pytest.mark.live(run_again)
