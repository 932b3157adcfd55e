"""Builds a thread from py-spy's frames, Python and native, whichever form they were printed in."""

import re

from vllm_collectors.observations import OUTERMOST, Frame, Thread, trim_frames

_MAX_TEXT = 400
_PYTHON_NAME = re.compile(r"(?!0x)(?:\w+|<[\w ]+>)(?:\.(?:\w+|<[\w ]+>))*")
_NATIVE_FILE = re.compile(r"\.(?:so(?:\.[\w.]+)?|dylib|c|cc|cpp|cxx|h|hh|hpp|cu|cuh|rs|S|inc|inl|tcc|pyx|pxd|pxi)$")
_UNNAMED = re.compile(r"0x[0-9a-fA-F]+|\?+|")
# CUDA's driver and runtime, HIP, Level Zero, Synapse and Ascend. The runtime's own copy may begin with underscores.
_DRIVER_CALL = re.compile(r"_*(?:cu|cuda|hip|ze|syn|aclrt)[A-Z]\w*")
_DRIVER_LIBRARY = re.compile(r"(?:libcuda|libamdhip64)\.so[.\d]*$")
_IMPORT_ROOT = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python\d[\d.]*t?)/")


class ThreadBuilder:
    """Builds a thread from its frames, innermost first."""

    def __init__(self) -> None:
        self._frames: list[Frame] = []
        self._innermost_named: str | None = None
        self._driver_call: str | None = None

    @property
    def is_whole(self) -> bool:
        return bool(self._frames) and self._frames[-1].name.endswith(OUTERMOST)

    def add(self, name: str, file: str, line: int) -> None:
        name, file = name[:_MAX_TEXT], file[-_MAX_TEXT:]
        if _is_python(name, file, line):
            # Where the packages are installed, such as /opt/vllm, must not count as a frame's file.
            root = _IMPORT_ROOT.match(file)
            self._frames.append(Frame(name, file[root.end() :] if root else file, line))
            trim_frames(self._frames)
        elif not self._frames and (library := _DRIVER_LIBRARY.search(file)):
            self._driver_call = self._driver_call or (name if _DRIVER_CALL.fullmatch(name) else library[0])
        elif not self._frames and not _UNNAMED.fullmatch(name):
            self._innermost_named = self._innermost_named or name
            if self._driver_call is None and _DRIVER_CALL.fullmatch(name):
                self._driver_call = name

    def build(self, name: str, tid: int | None, is_active: bool | None) -> Thread:
        leaf = self._driver_call or self._innermost_named
        return Thread(name=name[:_MAX_TEXT], tid=tid, frames=tuple(self._frames), is_active=is_active, native_leaf=leaf)


def _is_python(name: str, file: str, line: int) -> bool:
    """A script such as `vllm` has no extension, and neither has the interpreter. Only the script has lines."""
    if not _PYTHON_NAME.fullmatch(name) or _NATIVE_FILE.search(file):
        return False
    return line > 0 or file.endswith((".py", ">"))
