"""Every option of a command line, without knowing vLLM's list of them."""

import re
from collections.abc import Sequence

_NAME = re.compile(r"(--?[A-Za-z][\w-]*)(\.[\w.-]+)?(?:=(.*))?", re.DOTALL)
_SHORT_FORMS = {"-ac": "--attention-config", "-asc": "--api-server-count", "-sc": "--speculative-config"}
# The word after one of these is the model. Any other switch before it takes the model for its value.
_SWITCHES = ("--disable-custom-all-reduce", "--enforce-eager", "--trust-remote-code")


def options_in(arguments: Sequence[str]) -> dict[str, str]:
    """Each name, spelled with dashes, and its first value. A switch is "true", and "false" in its --no- form."""
    options = {}
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if found := _NAME.fullmatch(word):
            name = (_SHORT_FORMS.get(found[1], found[1]) + (found[2] or "")).replace("_", "-")
            if name.startswith("--no-"):
                options[f"--{name.removeprefix('--no-')}"] = "false"
            elif found[3] is not None:
                options[name] = found[3]
            else:
                has_value = following and name not in _SWITCHES and not _NAME.fullmatch(following)
                options[name] = following if has_value else "true"
    return options
