"""Which server `watch` chooses. It is shown only this test's own descendants."""

import io
import os
import shlex
import signal
import threading

import psutil
import pytest

from tests.support.programs import Program, StandIn, stand_in_command
from tests.support.waiting import free_port, wait_for
from vllm_collectors.observations import Life, ProcessTable
from vllm_collectors.probes.endpoint import find_endpoints
from vllm_collectors.processes import index as index_module
from vllm_collectors.processes.exits import ExitCollector
from vllm_collectors.processes.index import ProcessIndex
from vllm_collectors.processes.table import ProcessCollector
from vllm_collectors.system import clock, procfs
from vllm_watchdog.config.settings import Settings
from vllm_watchdog.live import shared
from vllm_watchdog.node.one_server import OneServerAgent


@pytest.fixture
def table_reader(tmp_path, monkeypatch):
    def own_pids():
        return [child.pid for child in psutil.Process().children(recursive=True)]

    def make(pid=None, **options):
        agents.append(
            agent := OneServerAgent(Settings(pid=pid, **options, state_dir=tmp_path / "state"), io.StringIO())
        )
        collector = ProcessCollector(lambda: (agent.servers or [agent.shown])[-1].target.choose(), lambda _: None)

        def table():
            list(agent.shared.census.collect())
            agent.turn(clock.now())
            return next(item for item in list(collector.collect()) if isinstance(item, ProcessTable))

        table.agent = agent
        return table

    agents = []
    monkeypatch.setattr(shared, "ProcessIndex", lambda: ProcessIndex(own_pids))
    yield make
    for each in agents:
        each.finish()


def test_it_waits_for_a_server_finds_its_port_and_follows_its_restart(tmp_path, table_reader):
    table = table_reader()
    assert table().life is None
    for _ in range(2):
        with StandIn(tmp_path / "server", "--port", free_port()) as server:
            found = table()
            assert found.life.pid == server.pid
            assert [each.role for each in found.processes] == ["api", "engine", "worker", "worker"]
            assert find_endpoints(found)[0].url == server.url
        wait_for(lambda: not table().processes, "the processes to go")


def test_with_two_servers_it_names_both_and_chooses_neither(tmp_path, cleanup, table_reader):
    servers = [cleanup(StandIn(tmp_path / name)) for name in "ab"]
    found = table_reader()()
    assert (found.life, found.candidates) == (None, tuple(sorted(server.pid for server in servers)))


@pytest.mark.parametrize("way", ["--pid", "--pod", "found"])
def test_a_neighbour_is_never_taken_for_the_restarted_server(tmp_path, cleanup, table_reader, server, way):
    table = table_reader(
        **{"--pid": {"pid": server.pid}, "--pod": {"pod": "chat", "service_account_dir": tmp_path}, "found": {}}[way]
    )
    life = table().life
    cleanup(StandIn(tmp_path / "neighbour"))
    table()
    server.kill()
    assert [table().life for _ in range(3)] == [life] * 3


@pytest.mark.parametrize("counter", ["counts", "wraps", "is hidden"])
def test_on_a_crowded_host_a_new_process_is_found_at_the_next_scan(tmp_path, cleanup, monkeypatch, server, counter):
    new = cleanup(Program(["sleep", "600"], tmp_path / "log"))
    before, after = {"counts": (new.pid - 1, new.pid), "wraps": (new.pid + 9, new.pid), "is hidden": (None, None)}[
        counter
    ]
    listed = [server.pid]
    monkeypatch.setattr(index_module, "_FEW_PROCESSES", 1)
    monkeypatch.setattr(procfs, "last_pid", iter([before, before, before, after]).__next__)
    index = ProcessIndex(lambda: listed)
    for _ in range(3):
        index.refresh(in_turns=False)
    assert set(index.entries) == {server.pid}
    if counter != "counts":  # only then does it need the listing
        listed.append(new.pid)
    index.refresh(in_turns=False)
    assert set(index.entries) == {server.pid, new.pid}


def test_a_thread_is_not_taken_for_a_process():
    answers = []
    thread = threading.Thread(target=lambda: answers.append(procfs.is_process(threading.get_native_id())))
    thread.start()
    thread.join(30)
    assert (answers, procfs.is_process(os.getpid())) == ([False], True)


def test_a_wrappers_pid_leads_to_the_server_below_it(tmp_path, cleanup, table_reader):
    command = shlex.join(map(str, stand_in_command(tmp_path / "server")))
    wrapper = cleanup(Program(["sh", "-c", f"{command}; true"], tmp_path / "log"))
    wrapper.printed("listening")
    assert table_reader(wrapper.pid)().life.pid == wrapper.descendants()[0].pid


def test_a_second_server_below_a_wrapper_does_not_displace_the_first(tmp_path, cleanup, table_reader):
    first, second = (shlex.join(map(str, stand_in_command(tmp_path / name))) for name in "ab")
    script = f"{first} & until [ -e {tmp_path}/go ]; do sleep 0.1; done; {second}; true"
    wrapper = cleanup(Program(["sh", "-c", script], tmp_path / "log"))
    wrapper.printed("listening")
    life = (table := table_reader(wrapper.pid))().life
    (tmp_path / "go").touch()
    wrapper.printed("(?s)listening.*listening")
    assert [table().life for _ in range(8)] == [life] * 8


def test_a_process_that_takes_a_new_title_stays_the_same_server(tmp_path, cleanup, table_reader):
    script = f"until [ -e {tmp_path}/go ]; do sleep 0.1; done; exec -a ray::Actor.generate sleep 100"
    table = table_reader(cleanup(Program(["bash", "-c", script], tmp_path / "log")).pid)
    table()
    [watched] = table.agent.servers
    (tmp_path / "go").touch()
    wait_for(lambda: table() and table.agent.shown.target.found.choice.argv[0] == "ray::Actor.generate", "its title")
    assert table.agent.servers == (watched,)


def test_any_pid_is_trusted_and_no_port_of_another_process_is_probed(tmp_path, cleanup, table_reader, server):
    port = server.url.rpartition(":")[2]
    sleeper = cleanup(Program(["sh", "-c", "sleep 100; true", "--port", port], tmp_path / "log"))
    found = table_reader(sleeper.pid)()
    assert (found.life.pid, found.launch.port, find_endpoints(found)) == (sleeper.pid, int(port), [])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV])
def test_an_exit_is_reported_with_its_status(tmp_path, cleanup, number):
    sleeper, exits = cleanup(Program(["sleep", "100"], tmp_path / "log")), ExitCollector()
    exits.watch(Life(sleeper.pid, procfs.stat(sleeper.pid).start_ticks))
    os.kill(sleeper.pid, number)
    assert [(each.pid, each.status) for each in wait_for(lambda: list(exits.collect()), "an exit")] == [
        (sleeper.pid, -number)
    ]
