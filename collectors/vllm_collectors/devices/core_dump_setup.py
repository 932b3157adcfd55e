"""How one rank was set up for CUDA core dumps: whether it may be asked, where its pipe is and where a dump goes."""

import glob
import os
import re
import socket
from collections.abc import Mapping

from vllm_collectors.devices.pipes import is_pipe
from vllm_collectors.observations import Process
from vllm_collectors.system import procfs
from vllm_collectors.system.server_files import ServerFiles

_TRIGGER = "CUDA_ENABLE_USER_TRIGGERED_COREDUMP"
_FLAGS = "CUDA_COREDUMP_GENERATION_FLAGS"
_DEFAULT_PIPES = ("corepipe.cuda.%h.%p", "corepipe_%h_%p")  # as documented, and as some drivers name it
_DEFAULT_FILE = "core_%t_%h_%p.nvcudmp"
_MAX_MATCHES = 256


class CoreDumpSetup:
    def __init__(self, rank: Process, inherited: Mapping[str, str]) -> None:
        self.rank = rank
        # Taking a title wipes a process's own variables. They were then those of the server.
        own = procfs.environ(rank.pid)
        self._environ = own if _TRIGGER in own else inherited
        self._files = ServerFiles(rank.life)

    def refusal(self) -> str | None:
        """Why it must not be asked, and what to do."""
        flags = [flag.strip() for flag in self._environ.get(_FLAGS, "").split(",")]
        if self._environ.get(_TRIGGER) != "1":
            return f"vLLM is not known to have {_TRIGGER}=1. Start it with that, and with skip_abort in {_FLAGS}."
        if "skip_abort" not in flags:
            return f"a dump would end the rank. Start vLLM with skip_abort in {_FLAGS}."
        if "CUDA_MPS_PIPE_DIRECTORY" in self._environ:
            return "under MPS a dump makes every other client fail. Run without MPS, or without --cuda-core-dump."
        return None

    def pipe(self) -> str | None:
        chosen = self._environ.get("CUDA_COREDUMP_PIPE")
        paths = [path for template in ([chosen] if chosen else _DEFAULT_PIPES) for path in self._matches(template)]
        # An earlier server with the same pid may have left one with an earlier time in its name.
        return max(filter(is_pipe, paths), default=None)

    def destination(self) -> str:
        """Where a dump goes, as the rank sees it. TIME stands for the moment of the dump, in Unix seconds."""
        if self._file.startswith("|"):
            return "the command in CUDA_COREDUMP_FILE"
        name = self._filled(self._file).replace("%t", "TIME")
        return os.path.join(procfs.link(self.rank.pid, "cwd") or "", name)

    def written_since(self, since: float) -> tuple[tuple[str, int], ...]:
        """Each dump, with its size."""
        paths = (path for path in self._matches(self._file) if self._files.is_newer(path, since))
        try:
            return tuple((path, os.lstat(path).st_size) for path in paths)
        except OSError:
            return ()

    @property
    def _file(self) -> str:
        return self._environ.get("CUDA_COREDUMP_FILE") or _DEFAULT_FILE

    def _filled(self, template: str) -> str:
        values = {"%p": str(self.rank.own_pid or self.rank.pid), "%h": self._host_name()}
        return re.sub("%[ph]", lambda found: values[found[0]], template)

    def _matches(self, template: str) -> list[str]:
        pattern = glob.escape(self._files.path(self._filled(template))).replace("%t", "[0-9]*")
        return sorted(glob.glob(pattern))[-_MAX_MATCHES:]

    def _host_name(self) -> str:
        """The rank's host name. Never a wildcard, which in a shared folder could match another pod's pipe."""
        if procfs.link(self.rank.pid, "ns/uts") == procfs.link(os.getpid(), "ns/uts"):
            return socket.gethostname()
        path = self._files.path("/etc/hostname")
        return self._environ.get("HOSTNAME") or (
            self._files.tail(path).strip() if self._files.is_newer(path, 0) else ""
        )
