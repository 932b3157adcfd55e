"""Turns fields of `Settings` into a command's options, so that each is declared once."""

import functools
from collections.abc import Callable, Collection
from typing import Any, get_origin

import click

from vllm_watchdog.config.settings import Settings, load_settings

Command = Callable[..., int | None]


def with_settings(
    names: Collection[str], *, reads_other_variables: bool = True, shape: type[Settings] = Settings
) -> Callable[[Command], Command]:
    """Adds an option for each named field, and passes the checked `Settings` to the command as its first argument."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def checked(**arguments: Any) -> int | None:
            given = {name: arguments.pop(name) for name in names}
            options = {name: value for name, value in given.items() if value not in (None, (), False)}
            if not reads_other_variables:
                options |= {name: default for name, default in shape.model_construct() if name not in names}
            return command(load_settings(options, shape), **arguments)

        for name in reversed(list(names)):  # click lists the innermost decorator's option last
            field = shape.model_fields[name]
            click.option(
                f"--{name.replace('_', '-')}",
                is_flag=field.annotation is bool,
                multiple=get_origin(field.annotation) is tuple,
                metavar=field.title,
                help=field.description,
            )(checked)
        return checked

    return decorate
