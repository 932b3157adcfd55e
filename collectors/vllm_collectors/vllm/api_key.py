"""The key that a vLLM server asks of its clients."""

import argparse
from collections.abc import Mapping, Sequence

KEY_VARIABLE = "VLLM_API_KEY"


def api_key(argv: Sequence[str], config_arguments: Sequence[str], environ: Mapping[str, str]) -> str | None:
    """As vLLM chooses it: the command line, then the config file, then the variable. Of several, any will do."""
    return _option(argv) or _option(config_arguments) or environ.get(KEY_VARIABLE) or None


def _option(arguments: Sequence[str]) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--api-key", nargs="*", default=[])
    words = [word.replace("_", "-", 1) if word.startswith("--api_") else word for word in arguments]
    return next(filter(None, parser.parse_known_args(words)[0].api_key), None)
