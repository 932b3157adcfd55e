import os

_LIKE_CONDAS_PYTHON = """
import os

def posix_spawn(*arguments, real=os.posix_spawn, **options):
    if options.get("setsid"):
        raise NotImplementedError("posix_spawn: setsid unavailable on this platform")
    return real(*arguments, **options)

os.posix_spawn = posix_spawn
"""


def test_the_watcher_starts_in_a_group_of_its_own_on_a_python_built_for_an_old_libc(tmp_path, server, watch):
    (tmp_path / "sitecustomize.py").write_text(_LIKE_CONDAS_PYTHON)
    watchdog = watch(server, env={"PYTHONPATH": str(tmp_path)})
    watchdog.reaches("idle")
    assert os.getpgid(watchdog.descendants()[0].pid) != os.getpgid(watchdog.pid)
