"""The model that evaluation and chat sample from: here, or on a server."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from ponder.core.records import Sampling
from ponder.core.run import Row
from ponder.core.settings import Asking
from ponder.thinking.sweep import Writer

A = TypeVar("A", bound=Asking)


def with_defaults(settings: A, remote_max_tokens: int = 1024) -> A:
    if settings.url:
        return settings.model_copy(update={"max_tokens": settings.max_tokens or remote_max_tokens})
    from ponder.commands import setup

    return setup.for_device(settings)


@contextmanager
def open_writer(
    settings: A, earlier: Row, *, budgeted: bool, confidence: bool, thrifty: bool = False
) -> Iterator[tuple[A, Writer]]:
    """The settings as they were resolved, and their model. `earlier` are those of a run that is being resumed.

    `thrifty` is for requests that are paid for: none is spent on a probe, and none abandoned at the first Ctrl-C.
    """
    if settings.url:
        from ponder.remote import connect

        with connect(settings, _sampling(settings, confidence), budgeted=budgeted) as server:
            server.thrifty = thrifty
            yield settings.model_copy(update={"model": server.model}), server
        return
    from ponder.commands import setup
    from ponder.engine import Local

    with setup.within_memory(settings):
        settings, policy = setup.load(settings, earlier)
        settings = setup.fill(settings, max_tokens=setup.usual_reply(policy))
        settings, engine = setup.start_engine(settings, policy, earlier)
        yield settings, Local(engine, _sampling(settings, confidence), settings.max_prompt_tokens)


def _sampling(settings: Asking, confidence: bool) -> Sampling:
    assert settings.max_tokens
    return Sampling(settings.max_tokens, settings.temperature, settings.top_p, confidence=confidence)
