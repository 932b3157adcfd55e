"""Writes a bundle where --output says. It reads nothing from /proc, so `anonymize` runs on any system."""

import sys
from pathlib import Path

from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.evidence.anonymize import anonymized
from vllm_watchdog.plumbing.whole_files import write_whole
from vllm_watchdog.storage.bundle import Bundle, build_bundle
from vllm_watchdog.storage.saved_bundle import read_capture


def save_anonymized_copy(path: Path, output: Path) -> None:
    refuse_a_terminal(output)
    write_bundle(build_bundle(anonymized(read_capture(path))), output)


def refuse_a_terminal(output: Path) -> None:
    if str(output) == "-" and sys.stdout.isatty():
        raise WatchdogError("A bundle is binary. Redirect stdout to a file, or give --output FILE.")


def write_bundle(bundle: Bundle, output: Path) -> None:
    if str(output) == "-":
        sys.stdout.buffer.write(bundle.data)
        return
    path = output / bundle.name if output.is_dir() else output
    try:
        if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
            path.write_bytes(bundle.data)
        else:
            write_whole(path, bundle.data)
    except OSError as error:
        raise WatchdogError(
            f"{path} cannot be written: {error.strerror}. Choose another place with --output."
        ) from None
    print(path)
