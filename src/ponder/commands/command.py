"""Turning a function of settings into a function of keyword arguments."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from ponder.core.run import Row

P = ParamSpec("P")
S = TypeVar("S")


def command(settings: Callable[P, S]) -> Callable[[Callable[[S], Row]], Callable[P, Row]]:
    """The function takes on the signature of its settings class, for type checkers and for help()."""

    def decorate(function: Callable[[S], Row]) -> Callable[P, Row]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Row:
            return function(settings(*args, **kwargs))

        call.__dict__.update(__signature__=inspect.signature(settings), settings=settings)
        return call

    return decorate
