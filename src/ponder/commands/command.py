"""Turning a function of settings into a function of keyword arguments, which runs on as many ranks as there are."""

import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import ParamSpec, TypeVar

from ponder.cluster import place
from ponder.commands.modes import usual_modes
from ponder.core import team
from ponder.core.errors import PonderError
from ponder.core.events import log
from ponder.core.run import Row, check_ranks_agree
from ponder.core.settings import Job

P = ParamSpec("P")
S = TypeVar("S")


def command(settings: Callable[P, S]) -> Callable[[Callable[[S], Row]], Callable[P, Row]]:
    """The function takes on the signature of its settings class, for type checkers and for help()."""

    def decorate(function: Callable[[S], Row]) -> Callable[P, Row]:
        @wraps(function)
        @_leaving_the_gpu_free()
        @usual_modes()
        def call(*args: P.args, **kwargs: P.kwargs) -> Row:
            values, ranks = settings(*args, **kwargs), place()[1]
            if not isinstance(values, Job) or ranks == values.devices == 1:
                return function(values)
            if getattr(values, "url", None):
                if ranks > 1:
                    raise PonderError("With --url it is the server that samples. Use one process, and --concurrency.")
                # A recipe gives every stage its devices.
                log.warning("With --url it is the server that samples, so --concurrency sets the pace, not --devices.")
                return function(values)
            if ranks == 1:
                from ponder.cluster.launch import launch

                return launch(partial(call, *args, **kwargs), values.devices)

            from ponder.cluster.join import as_rank
            from ponder.models.device import choose_device

            with as_rank(choose_device(values.device), values.rank_timeout):
                # Even a setting that changes no result can decide when the ranks wait for each other.
                check_ranks_agree(values, {}, {"out", "devices"})
                if values.devices not in (1, team.neighbours()):
                    log.warning("--devices has no effect under torchrun, which has started %d ranks.", ranks)
                return function(values)

        call.__dict__.update(__signature__=inspect.signature(settings), settings=settings)
        return call

    return decorate


@contextmanager
def _leaving_the_gpu_free() -> Iterator[None]:
    """For the program that called. A model's modules and their faster forward functions hold each other."""
    yield
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
