import os
import signal

_LIKE_CONDAS_PYTHON = """
import os, signal

def posix_spawn(*arguments, real=os.posix_spawn, **options):
    if options.get("setsid"):
        raise NotImplementedError("posix_spawn: setsid unavailable on this platform")
    return real(*arguments, **options)

os.posix_spawn = posix_spawn
vars(os).pop("pidfd_open", None)
vars(signal).pop("pidfd_send_signal", None)
"""


def test_it_watches_and_recovers_on_a_python_built_for_an_old_libc(tmp_path, server, watch):
    (tmp_path / "sitecustomize.py").write_text(_LIKE_CONDAS_PYTHON)
    watchdog = watch(server, "--restart-after", "1s", env={"PYTHONPATH": str(tmp_path)})
    watchdog.reaches("idle")
    assert os.getpgid(watchdog.descendants()[0].pid) != os.getpgid(watchdog.pid)
    os.kill(server.titled("VLLM::Worker_TP1"), signal.SIGSTOP)
    assert server.process.wait(60) == 0
    assert watchdog.printed("Sent SIGTERM")
