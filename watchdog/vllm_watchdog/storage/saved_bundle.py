"""Opens a bundle of any released format, without extracting anything, and gives its parts as today's types."""

import io
import json
import tarfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from vllm_watchdog.diagnosis.inputs import Recording
from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.evidence.capture import Capture
from vllm_watchdog.plumbing.codec import from_json
from vllm_watchdog.storage.bundle import FORMAT_VERSION
from vllm_watchdog.storage.bundle_files import unzipped
from vllm_watchdog.storage.format_1 import upgrade_recording
from vllm_watchdog.verdict import Verdict

MAX_UNPACKED_BYTES = 256 << 20
_MAX_PART_BYTES = 64 << 20
_MAX_MEMBERS = 10_000
_DAMAGE = (OSError, EOFError, tarfile.TarError, zlib.error, RecursionError)

T = TypeVar("T")


@dataclass(frozen=True)
class _Format:
    """All that a newer manifest is sure to share with this one."""

    format_version: int


class SavedBundle:
    """Each part is parsed when it is asked for, so that damage in one costs no other."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._parts = _read(path, ("verdict.json", "capture.json", "replay.json"))
        self._version = self._parse(_Format, "manifest.json").format_version
        if self._version > FORMAT_VERSION:
            problem = f"{path} has format {self._version}; this release reads up to {FORMAT_VERSION}."
            raise WatchdogError(f"{problem} Upgrade it.")

    def verdict(self) -> Verdict:
        return self._parse(Verdict, "verdict.json")

    def verdict_as_stored(self) -> dict[str, Any]:
        """With any fields that this release does not know."""
        return self._parse(dict[str, Any], "verdict.json")

    def capture(self) -> Capture:
        return replace(self._parse(Capture, "capture.json"), recording=self.recording())

    def recording(self) -> Recording | None:
        if "replay.json" not in self._parts:
            return None
        if self._version > 1:
            return self._parse(Recording, "replay.json")
        try:
            upgraded = upgrade_recording(self._parse(dict[str, Any], "replay.json"), self.verdict())
            return from_json(Recording, json.dumps(upgraded))
        except (LookupError, TypeError, AttributeError, ValueError):
            raise self._damaged("replay.json") from None

    def _parse(self, shape: type[T], name: str) -> T:
        if name not in self._parts:
            problem = f"{self._path} is not a watchdog bundle: it has no {name}."
            raise WatchdogError(f"{problem} Unpack it and pass the logs inside.")
        try:
            return from_json(shape, self._parts[name])
        except ValueError:
            raise self._damaged(name) from None

    def _damaged(self, name: str) -> WatchdogError:
        return WatchdogError(f"{self._path} is damaged: its {name} is not valid. Download the bundle again.")


def read_capture(path: Path) -> Capture:
    return SavedBundle(path).capture()


def _read(path: Path, names: tuple[str, ...]) -> dict[str, bytes]:
    found: dict[PurePosixPath, bytes] = {}
    try:
        with unzipped(path) as file:
            unpacked = _Limited(file, path)
            with tarfile.open(fileobj=unpacked, mode="r|") as tar:  # type: ignore[call-overload]
                for count, member in enumerate(tar):
                    name = PurePosixPath(member.name)
                    is_wanted = member.isfile() and name.name in ("manifest.json", *names)
                    if count > _MAX_MEMBERS or (is_wanted and member.size > _MAX_PART_BYTES):
                        raise _too_big(path)
                    if is_wanted:
                        found[name] = tar.extractfile(member).read()
            while unpacked.read(1 << 20):  # the checksum is at the very end
                pass
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise WatchdogError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except _DAMAGE as error:
        raise WatchdogError(f"{path} is damaged ({error}). Download the bundle again.") from None
    return _beside_the_manifest(found, path)


def _beside_the_manifest(found: dict[PurePosixPath, bytes], path: Path) -> dict[str, bytes]:
    """Whoever unpacks a bundle to read it and packs it again usually adds a folder."""
    folders = {name.parent for name in found if name.name == "manifest.json"}
    outermost = [folder for folder in folders if folders.isdisjoint(folder.parents)]
    if len(outermost) > 1:
        raise WatchdogError(f"{path} holds {len(outermost)} bundles. Pack each one's folder by itself.")
    return {name.name: data for name, data in found.items() if name.parent in outermost}


def _too_big(path: Path) -> WatchdogError:
    return WatchdogError(f"{path} unpacks to more than a bundle can hold. Check that it came from vllm-watchdog.")


class _Limited:
    """Counts what is unpacked, the archive's own headers included."""

    def __init__(self, file: io.BufferedIOBase, path: Path) -> None:
        self._file = file
        self._path = path
        self._count = 0

    def read(self, size: int) -> bytes:
        if self._count > MAX_UNPACKED_BYTES:
            raise _too_big(self._path)
        data = self._file.read(size)
        self._count += len(data)
        return data
