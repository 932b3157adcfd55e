"""Recognises a vLLM server's command line and reads its shape."""

import re
from collections.abc import Sequence
from os.path import basename

from vllm_collectors.observations import Launch

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_SERVER_MODULE = re.compile(r"vllm\.entrypoints\.(\w+\.)*(api_server|cli\.main)(\.\w+)?")
_ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-n": "--nnodes",
}


def is_python(argv: Sequence[str]) -> bool:
    return bool(argv) and _PYTHON.fullmatch(basename(argv[0])) is not None


def server_arguments(argv: Sequence[str]) -> Sequence[str] | None:
    """The arguments after `vllm serve` or its module form. A command that merely mentions it gives None."""
    words = list(argv)
    if is_python(words):
        words.pop(0)
        while words and words[0].startswith("-") and words[0] not in ("-m", "-c"):
            del words[: 2 if words[0] in ("-X", "-W") else 1]
    if words[:1] == ["-m"] and len(words) > 1 and _SERVER_MODULE.fullmatch(words[1]):
        if "api_server" in words[1]:
            return words[2:]
        return words[3:] if words[2:3] == ["serve"] else None
    if len(words) > 1 and basename(words[0]) == "vllm" and words[1] == "serve":
        return words[2:]
    return None


def parse_launch(argv: Sequence[str]) -> Launch:
    arguments = server_arguments(argv)
    options = _options(argv[1:] if arguments is None else arguments)

    def number(name: str) -> int | None:
        value = options.get(name, "")
        return int(value) if value.isascii() and value.isdigit() and len(value) < 7 else None

    positional = arguments[0] if arguments and not arguments[0].startswith("-") else None
    return Launch(
        serves_http=arguments is not None and "--headless" not in options,
        model=options.get("--model") or positional,
        host=options.get("--host") or None,
        port=number("--port"),
        unix_socket=options.get("--uds") or None,
        tls="--ssl-certfile" in options,
        tensor_parallel=number("--tensor-parallel-size") or 1,
        pipeline_parallel=number("--pipeline-parallel-size") or 1,
        context_parallel=number("--prefill-context-parallel-size") or 1,
        data_parallel=number("--data-parallel-size") or 1,
        nodes=number("--nnodes") or 1,
        uses_ray="ray" in (options.get("--distributed-executor-backend"), options.get("--data-parallel-backend")),
    )


def _options(arguments: Sequence[str]) -> dict[str, str]:
    options = {}
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if word.startswith("-"):
            name, equals, value = word.partition("=")
            name = _ALIASES.get(name, name.replace("_", "-"))
            options[name] = value if equals else "" if following.startswith("-") else following
    return options
