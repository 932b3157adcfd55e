"""The ids and lengths of requests, from vLLM's request log and from the dump that it logs as it crashes."""

import re
from collections.abc import Iterator
from itertools import islice

from vllm_watchdog.logs.events import LogEvent
from vllm_watchdog.verdict import RequestInFlight

MAX_REQUESTS = 64
_ADDED, _ENDED, _DUMPED = "added_request", "ended_request", "dumped_request"
# A client can choose part of an id, so only plain ones are kept.
_ID = r"[\w.:-]{1,128}"
_STEP = re.compile(rf"(?:(Added)|Aborted|Finished) request(?:\(s\))? ({_ID}(?:,{_ID}){{0,63}})\.$", re.ASCII)
_NEW = re.compile(rf"NewRequestData\(req_id=({_ID}),(?:prompt_token_ids_len=(\d{{1,9}}))?", re.ASCII)
_CACHED = re.compile(r"CachedRequestData\(req_ids=\[([^\]]*+)\]")
_COUNTS = re.compile(r"\b(num_computed_tokens|num_output_tokens)=\[([\d, ]*+)\]")


def request_fields(text: str) -> dict[str, str]:
    """The requests that a line names, one field for each, so that each is bounded and redacted by itself."""
    if step := _STEP.match(text):
        name, values = _ADDED if step[1] else _ENDED, step[2].split(",")
    elif text.startswith("Dumping scheduler output"):
        name, values = _DUMPED, list(islice(_scheduled(text), MAX_REQUESTS))
    else:
        return {}
    return {f"{name}.{number}": value for number, value in enumerate(values)}


def added_in(event: LogEvent) -> list[str]:
    return _values(event, _ADDED)


def ended_in(event: LogEvent) -> list[str]:
    return _values(event, _ENDED)


def dumped_in(event: LogEvent) -> list[RequestInFlight]:
    rows = (re.fullmatch(r"(.*) (\d{1,9})?/(\d{1,9})?;", value) for value in _values(event, _DUMPED))
    return [
        RequestInFlight(id=row[1], prompt_tokens=_number(row[2]), output_tokens=_number(row[3])) for row in rows if row
    ]


def _values(event: LogEvent, name: str) -> list[str]:
    return [value for field, value in event.fields.items() if field.startswith(name)]


def _number(text: str | None) -> int | None:
    return int(text) if text else None


def _scheduled(dump: str) -> Iterator[str]:
    for new in _NEW.finditer(dump):
        yield f"{new[1]} {new[2] or ''}/0;"
    if not (cached := _CACHED.search(dump)):
        return
    ids = [each.strip(" '") for each in cached[1].split(",")]
    counts = {name: re.findall(r"\d{1,9}", numbers) for name, numbers in _COUNTS.findall(dump, cached.end())}
    computed, outputs = (counts.get(name, []) for name in ("num_computed_tokens", "num_output_tokens"))
    for index, identity in enumerate(ids):
        if re.fullmatch(_ID, identity, re.ASCII):
            output = int(outputs[index]) if len(outputs) == len(ids) else None
            # The latest token of output is not computed yet. Without any, the prompt is still being read.
            prompt = int(computed[index]) - output + 1 if output and len(computed) == len(ids) else 0
            yield f"{identity} {prompt if prompt > 0 else ''}/{'' if output is None else output};"
