"""The ways in which people and machines save a log. Each takes its lines and returns bytes."""

import json
import re

STAMP = "2026-12-25T03:00:00.000000001Z"
RECORD = re.compile(r"(?:\((\S+) pid=(\d+)\) )?([A-Z]+) (\d\d-\d\d \S+) \[?(\S+)\.py:(\d+)\] ?(.*)", re.DOTALL)


def plain(lines):
    return "".join(f"{line}\n" for line in lines).encode()


def prefixed(prefix):
    return lambda lines: plain(prefix + line for line in lines)


def encoded(encoding):
    return lambda lines: "".join(f"{line}\r\n" for line in lines).encode(encoding)


def coloured(escape):
    return lambda lines: plain(
        re.sub(r"^\(\S+ pid=\d+\)|ERROR|INFO", lambda m: f"{escape}[1;36m{m[0]}{escape}[0;0m", line) for line in lines
    )


def pieces(line, size):
    return [line[start : start + size] for start in range(0, len(line), size)] or [""]


def wrapped(width):
    return lambda lines: plain(piece for line in lines for piece in pieces(line, width))


def cri_in_parts(lines):
    rows = []
    for line in lines:
        *parts, last = pieces(line, 70)
        rows += [*(f"{STAMP} stdout P {part}" for part in parts), f"{STAMP} stdout F {last}"]
    return plain(rows)


def docker(lines):
    return plain(json.dumps({"log": f"{line}\n", "stream": "stdout", "time": STAMP}) for line in lines)


def json_formatter(lines):
    """One object per record, with a traceback under exc_info. Other output stays as it is."""
    rows, previous = [], None
    for line in lines:
        match = RECORD.match(line)
        if not match:
            rows.append(line)
        elif match.groups()[:6] == previous and ("exc_info" in rows[-1] or match[7].startswith("Traceback")):
            rows[-1]["exc_info"] = rows[-1].get("exc_info", "") + match[7].rstrip("\r") + "\n"
        else:
            name, pid, level, stamp, module, _, message = match.groups()
            record = {"asctime": stamp, "levelname": level, "name": f"vllm.{module}", "message": message.rstrip("\r")}
            rows.append(record | ({"vllm_process_name": name, "process": int(pid)} if pid else {}))
        previous = match and match.groups()[:6]
    return plain(row if isinstance(row, str) else json.dumps(row) for row in rows)


def in_a_bug_report(lines):
    before = ["### Describe the bug", "Last week we had `CUDA error: an illegal memory access was encountered`.", "```"]
    return plain([*before, *lines, "```", "I looked for CUDA out of memory and found nothing. Any ideas?"])


KEEPING_LINE_NUMBERS = {
    "crlf": encoded("utf-8"),
    "bom": encoded("utf-8-sig"),
    "powershell": encoded("utf-16"),
    "utf-16 with no mark": encoded("utf-16-be"),
    "invalid bytes": lambda lines: plain(lines).replace(b"/lib/", b"/l\xff\xfeb/"),
    "no final newline": lambda lines: plain(lines)[:-1],
    "colour": coloured("\x1b"),
    "colour in an editor": coloured("^["),
    "colour in syslog": coloured("#033"),
    "colour in a browser": coloured("\ufffd"),
    "indented": prefixed("    "),
    "quoted": prefixed("> "),
    "compose": prefixed("llm-1  | "),
    "kubectl": prefixed(f"[pod/llm-0/server] {STAMP} "),
    "cri": prefixed(f"{STAMP} stderr F "),
    "journald": prefixed("Dec 25 03:00:00 node-a vllm[7]: "),
    "unknown wrapper": prefixed("job.77/out :: "),
    "docker": docker,
    "lost indentation": lambda lines: plain(re.sub(" +", " ", line).strip() for line in lines),
}
MOVING_LINES = {
    "wrapped at 80": wrapped(80),
    "wrapped at 133": wrapped(133),
    "cri in parts": cri_in_parts,
    "json formatter": json_formatter,
    "bug report": in_a_bug_report,
}
