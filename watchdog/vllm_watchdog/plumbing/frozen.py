"""`dataclasses.replace`, several times as fast. The diagnosis copies its frozen state dozens of times a step."""

import dataclasses
from collections import deque
from collections.abc import Callable
from functools import cache
from itertools import repeat
from operator import attrgetter, call
from typing import TYPE_CHECKING, Any


@cache
def _copier(shape: type) -> Callable[..., Any]:
    names = [field.name for field in dataclasses.fields(shape)]
    if len(names) < 2 or hasattr(shape, "__post_init__") or "__slots__" not in vars(shape):
        return dataclasses.replace
    read, setters = attrgetter(*names), {name: getattr(shape, name).__set__ for name in names}

    def copy(old: object, /, **changes: object) -> object:
        new: object = object.__new__(shape)
        deque(map(call, setters.values(), repeat(new), read(old)), maxlen=0)  # a loop that runs in C
        for name, value in changes.items():
            setters[name](new, value)
        return new

    return copy


if TYPE_CHECKING:  # mypy checks the fields only under this name
    from dataclasses import replace as replace
else:

    def replace(old, /, **changes):
        return _copier(type(old))(old, **changes)
