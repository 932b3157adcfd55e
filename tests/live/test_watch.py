"""`watch` as a user runs it, on the stand-in's real processes with real py-spy."""

import json
import os
import shlex
import signal
import socket
import subprocess

import httpx
import pytest

from tests.support.programs import WATCHDOG, Program, StandIn, Watchdog, bundle_files, cli, stand_in_command
from tests.support.waiting import free_port, need, wait_for
from vllm_watchdog.verdict import Kind

QUICK = ("--stall-after", "4s")


@pytest.mark.smoke
def test_a_hang_is_caught_saved_replayed_resolved_and_still_listed_after_a_restart(server, watch):
    watchdog = watch(server, *QUICK)
    watchdog.reaches("idle")
    assert all(f'incidents_total{{kind="{kind}"}} 0.0' in watchdog.get("/metrics").text for kind in Kind)
    (server.faults / "rank1").touch()
    server.generate(5)
    incident = wait_for(lambda: (found := watchdog.status()["incident"]) and found["culprit"] and found, "a culprit")
    assert (incident["kind"], incident["culprit"]["pid"]) == ("engine_stall", server.titled("VLLM::Worker_TP1"))
    assert (watchdog.metric("state", state="stalled"), watchdog.metric("incidents_total")) == (1, 1)

    dump = watchdog.get("/dump")
    assert ".tar.gz" in dump.headers["content-disposition"]
    files = bundle_files(dump.content)
    assert json.loads(files["manifest.json"])["format_version"] == 2
    assert b"stand-in for vLLM" in files["logs/server.log"]
    (server.faults / "copy").write_bytes(dump.content)
    assert json.loads(cli("diagnose", "--json", server.faults / "copy").stdout) == json.loads(files["verdict.json"])

    (server.faults / "rank1").unlink()
    watchdog.reaches("idle")
    watchdog.process.terminate()
    assert watchdog.process.wait(30) == 0
    again = watch(server)
    assert [(each["id"], bool(each["resolved_at"])) for each in again.incidents()] == [(incident["id"], True)]
    assert "verdict.json" in again.dump(f"/incidents/{incident['id']}/dump")


def test_with_default_settings_a_rank_that_sticks_after_a_calm_spell_is_named(server, watch):
    """A short --stall-after, which most tests give, keeps the watchdog from ever slowing its pace."""
    server.generate()
    watchdog = watch(server)
    watchdog.reaches("serving")
    calm_at = watchdog.metric("loop_timestamp_seconds") + 12  # past its first look at a server, and a few slow turns
    wait_for(lambda: watchdog.metric("loop_timestamp_seconds") > calm_at, "a calm spell")
    assert watchdog.incidents() == []
    (server.faults / "rank1").touch()
    incident = wait_for(lambda: (found := watchdog.status()["incident"]) and found["culprit"] and found, "a culprit")
    assert (incident["kind"], incident["culprit"]["rank"]) == ("engine_stall", 1)


@pytest.mark.smoke
def test_a_crash_outlives_the_server_and_its_restart_is_followed(server, watch, cleanup):
    watchdog = watch(server)
    watchdog.reaches("idle")
    wait_for(lambda: all(each["frame"] for each in watchdog.status()["processes"]), "every stack")
    os.kill(server.titled("VLLM::Worker_TP0"), signal.SIGKILL)
    server.process.wait(30)
    assert watchdog.reaches("crashed")["incident"]["kind"] == "worker_died"
    assert any(name.startswith("stacks/rank0") for name in watchdog.dump())
    reborn = cleanup(StandIn(server.faults))
    assert watchdog.reaches("idle")["processes"][0]["pid"] == reborn.pid
    assert len(watchdog.incidents()) == 1


@pytest.mark.smoke
def test_a_rank_that_raises_is_named_from_the_log_that_was_found_unasked_and_never_goes_quiet(server, watch, cleanup):
    cleanup(Program(["sh", "-c", "while sleep 0.1; do echo 'INFO:     \"GET / HTTP/1.1\" 200 OK'; done"], server.log))
    watchdog = watch(server)
    watchdog.reaches("idle")
    (server.faults / "rank1").write_text("raise")
    server.generate(1)
    incident = watchdog.reaches("stalled")["incident"]
    assert (incident["kind"], incident["culprit"]["rank"]) == ("engine_exception", 1)
    assert "told to fail" in server.log.read_text().splitlines()[incident["evidence"][0]["line"] - 1]


def test_a_restarted_watcher_carries_on_with_the_open_incident(server, watch):
    watchdog = watch(server)
    os.kill(server.titled("VLLM::Worker_TP1"), signal.SIGSTOP)
    incident = watchdog.reaches("stalled")["incident"]
    watchdog.saved_bundle()
    os.kill(watchdog.titled("watcher_main"), signal.SIGKILL)
    watchdog.printed("is being restarted")
    assert watchdog.reaches("stalled")["incident"]["id"] == incident["id"]
    assert len(watchdog.incidents()) == 1


@pytest.mark.smoke
def test_a_second_nodes_stuck_rank_reaches_the_first_with_its_stack_over_the_token(tmp_path, server, watch, cleanup):
    (token := tmp_path / "token").write_text("sesame\r\n", encoding="utf-8-sig")  # as Notepad saves it
    other = cleanup(StandIn(tmp_path / "other"))
    peer = watch(other, "--token-file", token, "--node-name", "b", name="peer")
    leader = watch(server, "--token-file", token, "--node-name", "a", "--peer", peer.url)
    leader.headers = {"Authorization": "Bearer sesame"}
    wait_for(lambda: len(leader.status()["processes"]) == 8, "both nodes")
    os.kill(pid := other.titled("VLLM::Worker_TP1"), signal.SIGSTOP)
    culprit = leader.reaches("stalled")["incident"]["culprit"]
    assert (culprit["host"], culprit["pid"]) == ("b", pid)
    wait_for(lambda: f"stacks/rank1-b-{pid}.txt" in leader.dump(), "the peer's stack")


@pytest.mark.smoke
def test_dump_needs_no_daemon(server, tmp_path):
    done = cli("dump", "--pid", server.pid, "--output", tmp_path)
    files = bundle_files((tmp_path / done.stdout.strip()).read_bytes())
    assert sum(name.startswith("stacks/") for name in files) == 4


def test_the_demo_names_the_rank_and_leaves_a_bundle(tmp_path):
    done = cli("demo", env={"TMPDIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    assert "stand-in" in done.stdout
    assert "Rank 1 has been in Worker.forward" in done.stdout
    assert str(next(tmp_path.glob("*/incidents/*.tar.gz"))) in done.stdout


@pytest.mark.parametrize(
    ("options", "env", "words"),
    [
        (["--stall-after", "soon"], {}, "--stall-after 'soon' is not valid: give a duration"),
        ([], {"VLLM_WATCHDOG_STALL_AFTER": "-1"}, "VLLM_WATCHDOG_STALL_AFTER"),
        (["--listen", "nowhere"], {}, "HOST:PORT"),
        (["--no-such-option"], {}, "--no-such-option"),
        (["--state-dir", "/proc/none"], {"VLLM_WATCHDOG_PORT": "tcp://10.0.0.1:1"}, "cannot be written"),
        (["--token-file", "/none"], {}, "--token-file"),
        (["--pid", str(2**30)], {}, "There is no process"),
    ],
)
def test_a_bad_start_is_one_line_and_exit_2(options, env, words):
    done = cli("watch", "--pid", os.getpid(), "--listen", "127.0.0.1:0", *options, env=env)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert words in done.stderr


@pytest.mark.smoke
def test_only_two_routes_are_open_and_each_refusal_says_why_in_json(server, watch):
    watchdog, proxied = watch(server), {"X-Forwarded-For": "192.0.2.1"}
    assert [watchdog.get(path, headers=proxied).status_code for path in ("/metrics", "/healthz")] == [200, 200]
    for path in ("/", "/status", "/report", "/dump", "/incidents", "/incidents/none/dump", "/observations"):
        answer = watchdog.get(path, headers=proxied)
        assert (answer.status_code, "--token-file" in answer.json()["detail"]) == (403, True), path
    for path, status, words in [
        ("/dump?anonymize=ture", 422, "anonymize"),
        ("/report?anonymize=", 422, "anonymize"),
        ("/observations?output_age=soon", 422, "output_age"),
        ("/incidents/none/dump", 404, "no such incident"),
        ("/none", 404, "Not Found"),
    ]:
        answer = watchdog.get(path)
        detail = answer.json()["detail"]
        assert (answer.status_code, words in (detail[0]["loc"] if status == 422 else detail)) == (status, True), path


def test_a_taken_port_ends_watch_but_only_warns_run(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = ["--listen", f"127.0.0.1:{taken.getsockname()[1]}", "--state-dir", tmp_path]
        watched, ran = cli("watch", "--pid", os.getpid(), *options), cli("run", *options, "--", "echo", "done")
    assert (watched.returncode, watched.stderr.count("\n")) == (2, 1)
    assert (ran.returncode, ran.stdout) == (0, "done\n")
    assert "already in use" in watched.stderr
    assert "without HTTP" in ran.stderr


def test_run_serves_on_a_taken_port_once_it_is_free_and_keeps_it_through_a_restart(tmp_path, cleanup):
    def replace_watcher():
        old = ran.titled("watcher_main")
        os.kill(old, signal.SIGKILL)
        wait_for(lambda: ran.titled("watcher_main") != old, "a new watcher")

    def is_served():
        return httpx.get(f"http://{address}/healthz", trust_env=False).text == "ok\n"

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        address = f"127.0.0.1:{port}"
        options = ["--listen", address, "--state-dir", tmp_path / "state", *QUICK]
        command = stand_in_command(tmp_path / "server", "--tensor-parallel-size", 2)
        ran = cleanup(Program([*WATCHDOG, "run", *options, "--", *command], tmp_path / "log"))
        ran.printed("without HTTP until the port is free")
        replace_watcher()
        os.kill(ran.titled("VLLM::Worker_TP0"), signal.SIGSTOP)
        wait_for(lambda: list(tmp_path.glob("state/incidents/*.json")), "an incident, which needs no HTTP")
        assert "vllm-watchdog: listening" not in ran.output()
    ran.printed(f"vllm-watchdog: listening on http://{address}\n")
    wait_for(is_served, "an answer")
    replace_watcher()
    socket.create_connection(("127.0.0.1", port), timeout=5).close()  # the port stays open between watchers
    wait_for(is_served, "an answer from the new watcher")
    assert ran.output().count("vllm-watchdog: listening") == 1


@pytest.mark.smoke
def test_with_no_pid_it_waits_for_a_server_and_finds_its_port_and_log(tmp_path, cleanup):
    private = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]  # so that it can find no other server
    need(os.geteuid() == 0 and subprocess.run([*private, "true"]).returncode == 0, "needs a pid namespace")
    os.mkfifo(go := tmp_path / "go")
    server = shlex.join(map(str, stand_in_command(tmp_path / "server", "--port", free_port())))
    script = f'"$@" & read _ <{go}; {server} >{tmp_path}/server.log; wait'
    env = {"VLLM_WATCHDOG_NODE_NAME": "from-a-variable"}
    watchdog = cleanup(Watchdog(tmp_path / "watchdog", prefix=[*private, "sh", "-c", script, "sh"], env=env))
    watchdog.reaches("absent")
    go.write_text("\n")
    assert watchdog.reaches("idle")["processes"][0]["host"] == "from-a-variable"
    wait_for(lambda: not watchdog.status()["gaps"], "every source")
    assert "logs/server.log" in watchdog.dump()


def test_a_pattern_that_runs_away_is_a_gap_and_the_hang_is_still_caught(server, watch):
    watchdog = watch(server, *QUICK, "--redact", r"(a|aa)+!b")
    watchdog.reaches("idle")
    with server.log.open("a") as log:
        log.write(f"INFO 12-25 10:00:00 [loader.py:1] Loading weights took {'a' * 60}!c !b\n" * 200)
    wait_for(lambda: "redact" in [gap["source"] for gap in watchdog.status()["gaps"]], "the gap")
    (server.faults / "rank1").touch()
    server.generate(5)
    watchdog.reaches("stalled")


def test_a_key_in_the_config_file_is_removed_wherever_it_is_logged(tmp_path, cleanup, watch):
    (config := tmp_path / "c.yaml").write_text("api-key: open-sesame\npipeline-parallel-size: 3\n")
    server = cleanup(StandIn(tmp_path / "server", "--config", config))
    with server.log.open("a") as log:
        log.write("INFO 12-25 10:00:00 [auth.py:1] Checking against open-sesame now\n")
    watchdog = watch(server)
    assert watchdog.reaches("idle")["topology"]["sizes"]["PP"] == {"count": 3, "source": "config file"}
    wait_for(lambda: b"against [removed] now" in watchdog.dump().get("logs/server.log", b""), "the redacted line")
