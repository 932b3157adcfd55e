"""A pytest plugin that splits the everyday tests into two tiers: `make test` and `make test-live`.

A test is live if it starts a server, a watchdog or a browser. Its folder, or the fixtures and helpers that it names,
usually show that. Otherwise give it the mark `live`. The few with the mark `smoke` run in the quick tier instead.
"""

import inspect
import shlex
import sys

import pytest

from tests.support.waiting import can_unshare

LIVE_FOLDERS = ("tests/live/", "tests/self_faults/")
LIVE_FIXTURES = {"server", "server_under", "watch", "browser", "stalled", "exposition"}
LIVE_HELPERS = {"StandIn", "Watchdog", "NodeAgent", "stand_in_command"}


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["quick", "live"], help="run one tier of the selected tests, and not both")


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        if is_live(item):
            item.add_marker(pytest.mark.live)
    if tier := config.getoption("tier"):
        config.hook.pytest_deselected(items=[item for item in items if tier_of(item) != tier])
        items[:] = [item for item in items if tier_of(item) == tier]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    """Gives each worker a process namespace, so that no watchdog takes another test's server for its own, restarted."""
    own_processes = ("--pid", "--fork", "--kill-child", "--mount-proc")
    if can_unshare(*own_processes):
        for spec in specs:  # the shell stays, to reap orphans
            spec.python = shlex.join(["unshare", *own_processes, "sh", "-c", '"$@"; exit', "sh", sys.executable])


def is_live(item):
    fixtures, helpers = set(item.fixturenames), names_in(item.function.__code__)
    return item.nodeid.startswith(LIVE_FOLDERS) or fixtures & LIVE_FIXTURES or helpers & LIVE_HELPERS


def names_in(code):
    """The global names that a function uses, its inner functions included."""
    return set(code.co_names).union(*(names_in(each) for each in code.co_consts if inspect.iscode(each)))


def tier_of(item):
    return "live" if item.get_closest_marker("live") and not item.get_closest_marker("smoke") else "quick"
