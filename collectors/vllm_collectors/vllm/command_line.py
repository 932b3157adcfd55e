"""Recognises a vLLM server's command line and reads its shape."""

import argparse
import re
from collections.abc import Sequence
from functools import cache
from os.path import basename
from typing import NoReturn

from vllm_collectors.observations import Launch
from vllm_collectors.topology import SETTING_NAMES, Axis

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_SERVER_MODULE = re.compile(r"vllm\.entrypoints\.(\w+\.)*(api_server|grpc_server|cli\.main)(\.\w+)?")
_OPTIONS = (
    *SETTING_NAMES.values(),
    *("model", "host", "port", "uds", "ssl_certfile", "headless", "config", "grpc"),
    *("distributed_executor_backend", "data_parallel_backend", "data_parallel_multi_port_external_lb"),
)
_SHORT_FORMS = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "prefill_context_parallel_size": "-pcp",
    "data_parallel_backend": "-dpb",
    "data_parallel_multi_port_external_lb": "-dpm",
    "nnodes": "-n",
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
        if "grpc_server" in words[1]:
            return [*words[2:], "--grpc"]
        return words[3:] if words[2:3] == ["serve"] else None
    if len(words) > 1 and basename(words[0]) == "vllm" and words[1] == "serve":
        return words[2:]
    return None


def config_path(argv: Sequence[str]) -> str | None:
    """vLLM reads the file only after this exact word. Another program's --config is not vLLM's."""
    arguments = server_arguments(argv) or ()
    return arguments[arguments.index("--config") + 1] if "--config" in arguments[:-1] else None


def parse_launch(argv: Sequence[str], config_arguments: Sequence[str] | None = None) -> Launch:
    """`config_arguments` is the config file, spelled as options, or None if there is none or it was not read."""
    arguments = server_arguments(argv)
    is_server = arguments is not None
    typed = _options(argv[1:] if arguments is None else arguments, is_server=is_server)
    configured = _options(config_arguments or (), is_server=True)
    has_unread_config = "config" in (typed or {}) and config_arguments is None
    has_unread_options = is_server and (typed is None or configured is None or has_unread_config)
    typed, configured = typed or {}, configured or {}
    options = configured | typed
    default_size = 1 if is_server and not has_unread_options else None

    def number(name: str) -> int | None:
        value = options.get(name, "")
        return int(value) if value.isascii() and value.isdigit() and len(value) < 7 else None

    sizes = {axis: number(name) or default_size for axis, name in SETTING_NAMES.items()}
    positional = arguments[0] if arguments and not arguments[0].startswith("-") else None
    return Launch(
        serves_http=is_server and options.keys().isdisjoint(("headless", "grpc")),
        serves_grpc=is_server and "grpc" in options,
        has_port_per_engine=is_server and "data_parallel_multi_port_external_lb" in options,
        model=typed.get("model") or positional or configured.get("model"),
        host=options.get("host") or None,
        port=number("port"),
        unix_socket=options.get("uds") or None,
        tls="ssl_certfile" in options,
        tensor_parallel=sizes[Axis.TENSOR],
        pipeline_parallel=sizes[Axis.PIPELINE],
        context_parallel=sizes[Axis.CONTEXT],
        data_parallel=sizes[Axis.DATA],
        nodes=sizes[Axis.NODES],
        uses_ray="ray" in (options.get("distributed_executor_backend"), options.get("data_parallel_backend")),
        from_config=tuple(axis for axis, name in SETTING_NAMES.items() if name in configured and name not in typed),
        has_unread_options=has_unread_options,
    )


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _options(arguments: Sequence[str], *, is_server: bool) -> dict[str, str] | None:
    """Those that are given, or None if the words cannot be parsed."""
    words = [re.sub(r"^--[^=]*", lambda name: name[0].replace("_", "-"), word) for word in arguments]
    try:
        return vars(_parser(is_server=is_server).parse_known_args(words)[0])
    except ValueError:
        return None


@cache
def _parser(*, is_server: bool) -> _Parser:
    """In a program that embeds vLLM, only an option's full name can be trusted to mean the same."""
    parser = _Parser(add_help=False, allow_abbrev=is_server, argument_default=argparse.SUPPRESS)
    for name in _OPTIONS:
        short_forms = [_SHORT_FORMS[name]] if is_server and name in _SHORT_FORMS else []
        parser.add_argument(f"--{name.replace('_', '-')}", *short_forms, nargs="?", const="")
    return parser
