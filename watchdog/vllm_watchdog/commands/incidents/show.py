"""Prints the groups, so that what all of a group's incidents share stands out."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.text import Text

from vllm_watchdog.commands.incidents.groups import Counts, Group, grouped
from vllm_watchdog.commands.incidents.reading import Reader, merged
from vllm_watchdog.reports import phrases

_MAX_CHARACTERS = 300


def show_incidents(paths: Sequence[Path], *, as_json: bool) -> int:
    """Prints the groups. Returns 2 if there were problems and nothing else could be read, and else 0."""
    reader = Reader()
    groups = grouped(merged(reader.read(paths)))
    for problem in reader.problems:
        print(f"vllm-watchdog: {phrases.one_line(problem)}", file=sys.stderr)
    if reader.problems and not reader.usable_paths:
        return 2
    if as_json:
        print(json.dumps([asdict(group) for group in groups], indent=2))
    else:
        console = Console(soft_wrap=True)
        for line in _lines(groups):
            console.print(line)
    return 0


def _lines(groups: Sequence[Group]) -> Iterator[Text]:
    if not groups:
        yield Text("No incident was found. Give bundles, folders of them, or a watchdog's --state-dir.")
        return
    total = sum(group.count for group in groups)
    yield Text(f"{total} incident{'s' * (total > 1)}, {len(groups)} cause{'s' * (len(groups) > 1)}")
    for group in groups:
        yield Text()
        cause = f": {group.cause}" if group.cause else ""
        yield Text(phrases.one_line(f"{group.count} x {group.kind}{cause}", _MAX_CHARACTERS), "bold")
        for label, text in _rows(group, groups):
            yield Text.assemble(f"  {label:<10} ", text)


def _rows(group: Group, groups: Sequence[Group]) -> Iterator[tuple[str, Text]]:
    yield "Latest", Text(phrases.one_line(group.summary, _MAX_CHARACTERS))
    if times := [phrases.date(at) for at in (group.first_seen, group.last_seen) if at is not None]:
        yield "Seen", Text(" to ".join(dict.fromkeys(times)))
    facets = {
        "Nodes": group.nodes,
        "Devices": group.devices,
        "Ranks": group.ranks,
        "Models": group.models,
        "Workloads": group.workloads,
        "Images": group.images,
    }
    yield from ((label, _counted(counts, group.count)) for label, counts in facets.items() if counts)
    yield from (("" if index else "Versions", text) for index, text in enumerate(_versions(group, groups)))
    yield "Oldest", Text(phrases.one_line(group.incidents[0].files[0]), "dim")


def _versions(group: Group, groups: Sequence[Group]) -> Iterator[Text]:
    """The versions to show: vLLM's, or any other that sets a repeated fault apart where vLLM's does not."""
    seen = {name: {version for each in groups for version in each.versions.get(name, ())} for name in group.versions}
    spared = {name: sorted(seen[name] - counts.keys()) * (group.count > 1) for name, counts in group.versions.items()}
    for name, counts in group.versions.items():
        if counts and (name == "vllm" or (spared[name] and not spared.get("vllm"))):
            others = f"; not seen with {phrases.listed(spared[name])}" if spared[name] else ""
            shown = phrases.one_line(f"{name} ", _MAX_CHARACTERS), phrases.one_line(others, _MAX_CHARACTERS)
            yield Text.assemble(shown[0], _counted(counts, group.count), shown[1])


def _counted(counts: Counts, total: int) -> Text:
    names = [phrases.one_line(name, _MAX_CHARACTERS) for name in counts]
    if total == 1:
        return Text(names[0])
    if list(counts.values()) == [total]:
        return Text(f"{names[0]} (all {total})", "bold yellow")
    unknown = total - sum(counts.values())
    known = phrases.listed([f"{name} ({count})" for name, count in zip(names, counts.values(), strict=True)])
    return Text(known + f"; unknown ({unknown})" * bool(unknown))
