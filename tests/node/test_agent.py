"""The node agent among stand-in servers."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.support.node import NodeAgent, shortened
from tests.support.private import in_private
from tests.support.programs import Program, StandIn, Watchdog, cli, stand_in_command
from tests.support.receiver import Receiver
from tests.support.waiting import wait_for

QUICK = ("--stall-after", "3s")


def other_model(folder, *options):
    command = ["other/model" if word == "some/model" else word for word in stand_in_command(folder, *options)]
    return Program(command, folder / "server.log")


def hang(server):
    (server.faults / "rank1").touch()
    server.generate(5)


@in_private
def test_each_server_has_its_own_verdict_series_bundle_and_page(tmp_path, cleanup):
    well = cleanup(StandIn(tmp_path / "neighbour", "--port", 8001))
    agent = cleanup(NodeAgent(tmp_path / "agent", *QUICK))
    stuck = cleanup(StandIn(tmp_path / "stuck", "--port", 8002))
    watcher = agent.watcher_of(pid=stuck.pid, state="idle")
    assert agent.listed(pid=well.pid, state="idle")["id"] == "host_8001"
    hang(stuck)
    incident = watcher.reaches("stalled")["incident"]
    assert incident["culprit"]["pid"] == stuck.titled("Worker_TP1")
    assert [(each["id"], each["state"]) for each in agent.servers()] == [
        ("host_8002", "stalled"),
        ("host_8001", "idle"),
    ]
    assert b"/neighbour" not in b"".join(watcher.dump().values())
    assert [agent.metric("incident_info", server=name) for name in ("host_8001", "host_8002")] == [0, 1]
    series = [line for line in agent.get("/metrics").text.splitlines() if line.startswith("vllm_watchdog_")]
    assert {line.split("_")[2] for line in series if 'server="' not in line} == {"node", "build"}
    assert agent.metric("node_collector_up", collector="processes") == 1
    assert agent.metric("node_loop_timestamp_seconds") > 0
    page = agent.get("/").text
    assert page.index('href="servers/host_8002/"') < page.index('href="servers/host_8001/"')
    assert "Rank 1" in watcher.get("", follow_redirects=True).text
    assert json.loads(agent.printed(r"(\{.*)\n")[1])["server"] == "host_8002"

    listen = ("--listen", agent.url)
    everything, one = cli("status", *listen), cli("status", *listen, "--server", "host_8001")
    assert (everything.returncode, everything.stdout.split()[:2], one.returncode) == (1, ["stalled", "host_8002"], 0)
    assert "Rank 1" in everything.stdout
    assert "Leave out --server" in cli("status", *listen, "--server", "none").stderr


@in_private
def test_a_restart_keeps_the_id_and_twins_keep_theirs_when_the_agent_restarts(tmp_path, cleanup):
    first, second = (cleanup(StandIn(tmp_path / name)) for name in "ab")
    with NodeAgent(tmp_path / "agent") as agent:
        assert [agent.listed(pid=each.pid, state="idle")["id"] for each in (first, second)] == [
            "host_vllm",
            "host_vllm-2",
        ]
        os.kill(first.titled("Worker_TP1"), signal.SIGKILL)
        assert agent.listed(id="host_vllm", state="crashed")["incident"]["culprit"]["rank"] == 1
        first.kill()
        third = cleanup(StandIn(tmp_path / "a"))
        assert agent.listed(pid=third.pid, state="idle")["id"] == "host_vllm"
        assert agent.metric("server_starts_total", server="host_vllm") == 2
    agent = cleanup(NodeAgent(tmp_path / "agent"))
    assert [agent.listed(pid=each.pid)["id"] for each in (third, second)] == ["host_vllm", "host_vllm-2"]
    assert [each["kind"] for each in agent.watcher_of(pid=third.pid).incidents()] == ["worker_died"]


@in_private
def test_a_child_that_was_met_with_its_parents_command_line_is_no_second_server(tmp_path, cleanup):
    def once(name):
        return f"until [ -e {tmp_path / name} ]; do sleep 0.1; done"

    (tmp_path / "vllm").write_text(f"{once('exec')}; exec -a VLLM::EngineCore sleep 600")
    child, server = (f"exec -a python3 bash {tmp_path / name} serve m" for name in ("vllm", "bin/vllm"))
    (tmp_path / "start").write_text(f"({child}) & {once('known')}; {server}")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/vllm").write_text(f"touch {tmp_path}/exec; {once('never')}")
    agent = cleanup(NodeAgent(tmp_path / "agent"))
    parent = cleanup(Program(["bash", tmp_path / "start"], tmp_path / "log"))
    assert wait_for(agent.servers, "the child")[0]["pid"] != parent.pid
    (tmp_path / "known").touch()
    wait_for(lambda: [each["pid"] for each in agent.servers()] == [parent.pid], agent.servers, 20)


@in_private
def test_the_page_for_a_server_that_never_returns_is_closed(tmp_path, cleanup):
    env, hook = shortened("MAY_RETURN_SECONDS", tmp_path), cleanup(Receiver())
    agent = cleanup(NodeAgent(tmp_path / "agent", *QUICK, "--webhook", hook.url, env=env))
    with StandIn(tmp_path / "server") as server:
        watcher = agent.watcher_of(pid=server.pid, state="idle")
        hang(server)
        hook.gets(1)
    wait_for(lambda: hook.taken[-1]["event"] == "resolved", lambda: hook.taken)
    assert (hook.taken[-1]["server"], "is gone" in hook.taken[-1]["text"]) == (watcher.id, True)
    wait_for(lambda: watcher.incidents()[0]["resolved_at"], watcher.incidents)


@in_private
def test_a_server_that_has_gone_leaves_its_bundles_and_no_series_thread_or_descriptor(tmp_path, cleanup):
    env = shortened("STOPPED_SECONDS", tmp_path)
    agent = cleanup(NodeAgent(tmp_path / "agent", *QUICK, "--restart-after", "1h", env=env))
    process = psutil.Process(agent.titled("watcher_main"))

    def held():
        return f"{threads} threads and {descriptors} descriptors, not {process.num_threads()} and {process.num_fds()}"

    def come_hang_and_go():
        with StandIn(tmp_path / "server") as server:
            watcher = agent.watcher_of(pid=server.pid, state="idle")
            hang(server)
            watcher.reaches("stalled")
            (server.faults / "rank1").unlink()
            watcher.reaches("idle")
            os.kill(server.pid, signal.SIGTERM)
            wait_for(lambda: agent.servers() == [], agent.servers)
        return watcher

    agent.get("/")
    threads, descriptors = process.num_threads(), process.num_fds()
    watcher = come_hang_and_go()
    assert 'server="' not in agent.get("/metrics").text
    # The web server's pool may have gained a thread or two.
    wait_for(lambda: process.num_threads() <= threads + 2 and process.num_fds() <= descriptors, held)
    [incident] = watcher.incidents()
    assert json.loads(watcher.dump()["verdict.json"])["incident"]["id"] == incident["id"]
    assert (watcher.get("/status").status_code, agent.get("/servers/%2e%2e/incidents").status_code) == (410, 404)
    wait_for(lambda: f"servers/{watcher.id}/dump" in agent.get("/").text, "it among the departed")


@in_private
def test_a_neighbours_flood_and_frozen_port_do_not_keep_a_hang_from_being_named(tmp_path, cleanup):
    noisy, stuck = (cleanup(StandIn(tmp_path / name)) for name in ("noisy", "stuck"))
    agent = cleanup(NodeAgent(tmp_path / "agent", *QUICK))
    watcher = agent.watcher_of(pid=stuck.pid, state="idle")
    (noisy.faults / "api").touch()
    flood = f"while :; do yes 'ERROR ValueError: x' | head -c 20000000; sleep 1; truncate -s 0 {noisy.log}; done"
    cleanup(Program(["sh", "-c", flood], noisy.log))
    hang(stuck)
    assert watcher.reaches("stalled")["incident"]["culprit"]["rank"] == 1


@in_private
def test_a_log_that_two_servers_write_is_read_for_neither(tmp_path, cleanup):
    def start(name):
        return cleanup(Program(stand_in_command(tmp_path / name, "--tensor-parallel-size", 2), tmp_path / "both.log"))

    agent, first = cleanup(NodeAgent(tmp_path / "agent")), start("first")
    well = agent.watcher_of(pid=first.pid, state="idle", gaps=[])
    second = start("second")
    failing, worker = agent.watcher_of(pid=second.pid, state="idle"), second.titled("Worker_TP1")
    for each in (well, failing):
        wait_for(lambda each=each: "Another server writes to the same log" in str(each.status()["gaps"]), each.status)
    with first.log.open("a") as log:
        log.write(f"(Worker_TP1 pid={worker}) ERROR torch.OutOfMemoryError: CUDA out of memory. Tried to allocate\n")
    os.kill(worker, signal.SIGKILL)
    failing.reaches("crashed")
    assert (well.incidents(), b"Tried to allocate" in b"".join(well.dump().values())) == ([], False)


@in_private
def test_the_next_job_on_a_port_has_nothing_of_the_last_in_its_bundle(tmp_path, cleanup):
    agent = cleanup(NodeAgent(tmp_path / "agent"))
    with StandIn(tmp_path / "first-job", "--port", 8000) as first:
        watcher = agent.watcher_of(pid=first.pid, state="idle")
        wait_for(lambda: b"first-job/server.log" in b"".join(watcher.dump().values()), "its log")
    second = cleanup(StandIn(tmp_path / "second-job", "--port", 8000))
    assert agent.listed(pid=second.pid, state="idle")["id"] == watcher.id
    assert b"first-job" not in b"".join(watcher.dump().values())


@in_private
def test_a_job_that_takes_a_port_at_once_neither_hides_the_last_ones_death_nor_gets_its_incident(tmp_path, cleanup):
    agent = cleanup(NodeAgent(tmp_path / "agent"))
    with StandIn(tmp_path / "first", "--port", 8000) as first:
        port = agent.watcher_of(pid=first.pid, state="idle")
    second = cleanup(other_model(tmp_path / "second", "--port", 8000))
    forerunner = agent.watcher_of(pid=first.pid, state="absent")
    assert (agent.listed(pid=second.pid)["id"], port.incidents()) == ("host_8000", [])
    [death] = forerunner.incidents()
    assert (death["kind"], death["ending"], forerunner.id[:10]) == ("worker_died", "gone", "host_8000.")
    times = [agent.metric("last_incident_timestamp_seconds", server=each.id) for each in (port, forerunner)]
    assert (times[0], times[1] > 0) == (0, True)
    assert b"some/model" not in port.get("/").content + b"".join(port.dump().values())
    assert b"some/model" in port.dump(f"/incidents/{death['id']}/dump")["verdict.json"]  # the link in its message


@in_private
def test_watch_shows_a_crash_until_it_ends_as_gone_and_meanwhile_watches_a_stranger_too(tmp_path, cleanup):
    hook, env = cleanup(Receiver()), shortened("MAY_RETURN_SECONDS", tmp_path)
    with StandIn(tmp_path / "first", "--port", 8000):
        watchdog = cleanup(Watchdog(tmp_path / "watch", "--webhook", hook.url, env=env))
        watchdog.reaches("idle")
    crash = watchdog.reaches("crashed")["incident"]
    cleanup(other_model(tmp_path / "second", "--port", 8001))
    assert watchdog.reaches("idle")["circumstances"]["model"] == "other/model"
    _, end = hook.gets(2)
    assert (end["incident"]["id"], end["incident"]["ending"], end["state"]) == (crash["id"], "gone", "absent")
    assert (watchdog.incidents(), watchdog.get(f"/incidents/{crash['id']}/dump").status_code) == ([], 200)


@in_private
def test_a_server_under_run_is_left_to_its_own_watchdog(tmp_path, cleanup):
    cleanup(Watchdog(tmp_path / "run", command=stand_in_command(tmp_path / "own"))).reaches("idle")
    other, agent = cleanup(StandIn(tmp_path / "other")), cleanup(NodeAgent(tmp_path / "agent"))
    agent.listed(pid=other.pid, state="idle")
    assert len(agent.servers()) == 1


@pytest.mark.parametrize("host", ["0.0.0.0", "127.0.0.1"])
@in_private
def test_a_server_in_namespaces_of_its_own_is_asked_at_its_own_address_or_not_at_all(tmp_path, cleanup, host):
    cleanup(StandIn(tmp_path / "same-port", "--port", 8000)).generate()
    command = stand_in_command(tmp_path / "boxed", "--host", host, "--port", 8000)
    with_loopback = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command]
    box = cleanup(Program(["unshare", "--net", "--pid", "--fork", *with_loopback], tmp_path / "boxed.log"))
    box.printed("listening on")
    first = box.descendants()[0].pid
    inside = f"nsenter --net=/proc/{first}/ns/net ip"
    wiring = (
        f"ip link add here type veth peer name there netns {first} && ip address add 10.9.0.1/24 dev here && "
        f"ip link set here up && {inside} address add 10.9.0.2/24 dev there && {inside} link set there up"
    )
    subprocess.run(["sh", "-c", wiring], check=True)
    watcher = cleanup(NodeAgent(tmp_path / "agent")).watcher_of(pid=first)
    wanted = [] if host == "0.0.0.0" else ["metrics"]
    wait_for(lambda: [each["source"] for each in watcher.reaches("idle")["gaps"]] == wanted, watcher.status)
    assert all("listen on 0.0.0.0" in each["problem"] for each in watcher.status()["gaps"])


def test_options_that_need_kubernetes_say_so():
    done = cli("node", "--namespace", "team")
    assert (done.returncode, "Give --kubernetes-node too" in done.stderr) == (2, True)
