"""ponder.serve."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ponder.commands.command import command
from ponder.core.errors import PonderError
from ponder.core.events import log
from ponder.core.interrupts import handled_by
from ponder.core.records import Problem, Sampling
from ponder.core.run import Row
from ponder.serve.efforts import measured_efforts, usual_efforts
from ponder.serve.settings import ServeSettings
from ponder.thinking.budget import budgets_of

if TYPE_CHECKING:
    from ponder.serve.orders import Backend

# For a GPU, and for anything else.
CONTEXT, BATCH = (8192, 2048), (256, 32)


@command(ServeSettings)
def serve(settings: ServeSettings) -> Row:
    """Serve a model through the OpenAI API, with its thinking under each request's control."""
    with open_server(settings) as (server, _, run), handled_by(server.handle_exit):
        run()
    return {"stopped": True}


@contextmanager
def open_server(settings: ServeSettings) -> Iterator[tuple[Any, int, Callable[[], None]]]:
    """uvicorn's server, its port, and what serves until that is told to exit and its requests have finished."""
    import uvicorn

    from ponder.serve.app import create_app
    from ponder.serve.orders import Orders

    budgets_of(settings, [10**7 if settings.budget is None else settings.budget])
    efforts = measured_efforts(settings.curve) if settings.curve else None
    with _bound(settings.host, settings.port) as listener, _backend(settings) as (backend, model):
        path = Path(model)
        name = settings.name or (
            model if not path.is_absolute() else (path.parent if path.name == "model" else path).name
        )
        # A client may name a folder as the command did, from wherever that was.
        aliases = {"default", model, *("/".join(path.parts[start:]) for start in range(1, len(path.parts)))}
        orders = Orders(settings, backend, efforts or usual_efforts(backend.context))
        config = uvicorn.Config(
            create_app(orders, name, aliases),
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=settings.drain,
        )
        listener.listen(config.backlog)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        log.info("Serving %s at http://%s:%d/v1", name, host, listener.getsockname()[1])
        log.info("%d replies at a time, in a context of %d tokens.", backend.slots, backend.context)
        log.info("Budgets by effort: %s.", ", ".join(f"{level} {most}" for level, most in orders.efforts.items()))
        server = uvicorn.Server(config)

        def listen() -> None:
            with closing(backend):
                server.run([listener])

        def run() -> None:
            threading.Thread(target=listen, name="ponder-http", daemon=True).start()
            backend.run()

        yield server, listener.getsockname()[1], run


@contextmanager
def _bound(host: str, port: int) -> Iterator[socket.socket]:
    """Before the model loads, so that a port that is taken is found at once."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP) as listener:
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
        except OSError as error:
            raise PonderError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another.") from None
        yield listener


@contextmanager
def _backend(settings: ServeSettings) -> Iterator[tuple["Backend", str]]:
    if settings.url:
        from ponder.remote import connect
        from ponder.remote.completing import Completing
        from ponder.serve.proxy import Proxy

        with connect(settings, Sampling(1), budgeted=True) as server:
            assert isinstance(server, Completing)
            server.probe(Problem("", [{"role": "user", "content": "Hello."}]))
            yield Proxy(server, settings.context or server.context or CONTEXT[0]), server.model
        return
    from ponder.commands import setup
    from ponder.serve.batch import Batch

    settings = setup.for_device(settings)
    small = not str(settings.device).startswith("cuda")
    with setup.within_memory(settings):
        settings, engine = setup.start_engine(*setup.load(settings, {}), {})
        context = settings.context or min(CONTEXT[small], engine.policy.context or CONTEXT[small])
        if context > (engine.policy.context or context):
            raise PonderError(f"--context is {context}, and the model holds {engine.policy.context}.")
        if settings.memory:  # or else the longest prompt, which may never come, is left to fail by itself
            engine.room.require_prefill(context)
        yield Batch(engine, context, settings.max_batch or BATCH[small]), settings.model
