"""Lists the names in our frame data that a vLLM wheel does not have. It parses the wheel, and imports none of it.

The exit code is 1 if a name is newly lost, and 2 if the check could not be made.
"""

import argparse
import ast
import fnmatch
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from pydantic import TypeAdapter

from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.knowledge.data_files import FOLDER, TomlTable, load, read_toml

DATA_FILES = (FOLDER / "stack_frames.toml", FOLDER / "traceback_frames.toml")
EXPECTED = Path(__file__).with_suffix(".toml")

Functions = Mapping[str, set[str]]  # the own and the qualified names in each file


class Expected(TomlTable):
    """frames.toml describes these."""

    library_paths: tuple[str, ...]
    library_names: tuple[str, ...]
    older_releases: tuple[str, ...]

    def is_for_a_library(self, pattern: str) -> bool:
        return pattern in self.library_names or pattern.partition("@")[2].startswith(self.library_paths)


def functions_in(wheel: Path) -> Functions:
    try:
        with zipfile.ZipFile(wheel) as archive:
            files = [name for name in archive.namelist() if name.startswith("vllm/") and name.endswith(".py")]
            functions = {file: set(_names(ast.parse(archive.read(file), file))) for file in files}
    except (OSError, zipfile.BadZipFile) as error:
        raise WatchdogError(f"Cannot read {wheel}: {error}. Get a wheel with `pip download --no-deps vllm`.") from None
    except SyntaxError as error:
        raise WatchdogError(f"Cannot parse {error.filename}: {error.msg}. Run the check on a newer Python.") from None
    if not functions:
        raise WatchdogError(f"{wheel} has no sources under vllm/. Give the path of vLLM's own wheel.")
    return functions


def _names(node: ast.AST, scope: str = "") -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from (child.name, scope + child.name)
            yield from _names(child, f"{scope}{child.name}.<locals>.")
        elif isinstance(child, ast.ClassDef):
            yield from _names(child, f"{scope}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from _names(child, scope)


def is_present(pattern: str, functions: Functions) -> bool:
    """Of `outer>inner`, both must be defined. Whether one still calls the other is not checked."""
    names, _, part = pattern.partition("@")
    files = [each for file, each in functions.items() if part in file]
    return all(any(fnmatch.filter(each, name) for each in files) for name in names.split(">"))


def absent(data_files: Iterable[Path], functions: Functions, expected: Expected) -> list[tuple[str, str]]:
    """Each pattern, after the place that lists it."""
    return [
        (f"{path.name}, {meaning}", pattern)
        for path in data_files
        for meaning, patterns in read_toml(path).items()
        for pattern in patterns
        if not expected.is_for_a_library(pattern) and not is_present(pattern, functions)
    ]


def check(wheel: Path, data_files: Iterable[Path] = DATA_FILES, expected_file: Path = EXPECTED) -> int:
    try:
        expected = load(expected_file, TypeAdapter(Expected))
        missing = absent(data_files, functions_in(wheel), expected)
    except WatchdogError as error:
        print(error, file=sys.stderr)
        return 2
    kept = [each for each in missing if each[1] in expected.older_releases]
    lost = [each for each in missing if each not in kept]
    for title, group in (("Kept for older releases", kept), ("Newly lost", lost)):
        print(f"{title}: {len(group)}", *(f"  {where}: {pattern}" for where, pattern in group), sep="\n")
    if lost:
        print(f"Add what replaced each to the frame data, then list the old name in checks/{expected_file.name}.")
    return 1 if lost else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m checks.frames", description=__doc__)
    parser.add_argument("wheel", type=Path, help="the path of a vLLM wheel")
    sys.exit(check(parser.parse_args().wheel))
