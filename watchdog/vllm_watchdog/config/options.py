"""Gives a command the options of `Settings`, so that each is declared once."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, get_origin

import typer
from pydantic.fields import FieldInfo

from vllm_watchdog.config.settings import Settings, load_settings


def with_settings(
    names: Collection[str], *, reads_other_variables: bool = True, shape: type[Settings] = Settings
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The decorated function takes `settings` first. Values stay text until `Settings` checks them."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def parsed(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in names}
            options = {name: value for name, value in given.items() if value not in (None, [], False)}
            if not reads_other_variables:
                options |= {name: default for name, default in shape.model_construct() if name not in names}
            command(load_settings(options, shape), **arguments)

        own = [
            each.replace(kind=each.KEYWORD_ONLY) for each in list(inspect.signature(command).parameters.values())[1:]
        ]
        parameters = [*own, *(_parameter(name, shape.model_fields[name]) for name in names)]
        parsed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        parsed.__annotations__ = {each.name: each.annotation for each in parameters}
        return parsed

    return decorate


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    is_flag = field.annotation is bool
    shape: Any = bool if is_flag else list[str] | None if get_origin(field.annotation) is tuple else str | None
    option = typer.Option(
        f"--{name.replace('_', '-')}", help=field.description, metavar=field.title or None, show_default=False
    )
    default = False if is_flag else None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[shape, option])
