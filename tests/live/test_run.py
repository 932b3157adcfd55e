import os
import random
import signal
import subprocess

import psutil
import pytest

from tests.support.programs import WATCHDOG, Watchdog, clean_environ, stand_in_command


def run(tmp_path, *command, **options):
    argv = [*WATCHDOG, "run", "--listen", "127.0.0.1:0", "--state-dir", tmp_path, "--", *command]
    return subprocess.run(argv, capture_output=True, timeout=90, env=clean_environ(), **options)


@pytest.fixture
def running(tmp_path, cleanup):
    watchdog = cleanup(Watchdog(tmp_path / "run", command=stand_in_command(tmp_path / "faults")))
    watchdog.reaches("idle")
    return watchdog


@pytest.mark.smoke
def test_input_and_output_pass_through_unchanged(tmp_path):
    noise = random.Random(0).randbytes(3 << 20)
    done = run(tmp_path, "sh", "-c", "cat; printf 'no newline' >&2", input=noise)
    assert (done.returncode, done.stdout == noise) == (0, True)
    assert b"no newline" in done.stderr


@pytest.mark.parametrize(
    ("command", "code"), [(["sh", "-c", "exit 7"], 7), (["sh", "-c", "kill -9 $$"], 137), (["/none"], 127)]
)
def test_the_exit_code_is_the_commands(tmp_path, command, code):
    assert run(tmp_path, *command).returncode == code


def test_a_command_that_fails_before_the_watcher_is_up_is_still_diagnosed(tmp_path):
    done = run(
        tmp_path, "sh", "-c", "echo 'RuntimeError: CUDA error: an illegal memory access was encountered'; exit 1"
    )
    assert b'"kind": "illegal_memory_access"' in done.stderr


def test_an_orphan_that_ignores_sigterm_in_a_session_of_its_own_is_ended(tmp_path):
    done = run(tmp_path, "sh", "-c", "trap '' TERM; setsid sleep 300 & echo $!")
    assert not psutil.pid_exists(int(done.stdout))


@pytest.mark.smoke
def test_sigterm_is_passed_on_and_a_clean_stop_is_no_incident(running):
    running.process.terminate()
    assert running.process.wait(60) == 0
    assert "Shutting down" in running.output()
    assert not list(running.state_dir.glob("incidents/*"))


def test_under_nohup_a_hangup_hides_no_later_crash(tmp_path, cleanup):
    running = cleanup(Watchdog(tmp_path / "run", command=stand_in_command(tmp_path / "faults"), prefix=["nohup"]))
    running.reaches("idle")
    running.process.send_signal(signal.SIGHUP)
    running.dump()
    os.kill(running.titled("VLLM::Worker_TP1"), signal.SIGKILL)
    assert running.process.wait(60) == 1


@pytest.mark.smoke
def test_a_crash_that_the_server_exits_0_from_is_a_failure_with_a_report_and_a_bundle(running):
    os.kill(running.titled("VLLM::Worker_TP1"), signal.SIGKILL)
    assert running.process.wait(60) == 1
    assert str(running.saved_bundle()) in running.output()
