"""From settings to a server that is known to work."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from ponder.core.errors import PonderError, Unanswered
from ponder.core.records import Sampling
from ponder.core.run import Row
from ponder.core.settings import Asking
from ponder.models.chat import ChatFormat
from ponder.models.locate import load_tokenizer
from ponder.remote.chatting import Chatting
from ponder.remote.client import Client
from ponder.remote.completing import Completing


@contextmanager
def connect(settings: Asking, sampling: Sampling, *, budgeted: bool) -> Iterator[Chatting | Completing]:
    assert settings.url
    with closing(Client(settings.url, settings.retries, settings.timeout)) as client:
        listing = _listing(client, settings.model)
        shared = (client, settings.model or listing["id"], listing, sampling, settings.concurrency)
        if not (budgeted or settings.tokenizer or settings.template != "auto"):
            yield Chatting(*shared, system=settings.system, delimiters=settings.delimiters)
            return
        name = settings.tokenizer or settings.model or listing.get("root") or listing["id"]
        try:
            tokenizer = load_tokenizer(name)
        except PonderError as error:
            raise PonderError(
                f"{error}\nTo honour a budget or a template on a server, ponder needs the model's tokenizer. "
                "Name a Hub id or a folder with --tokenizer."
            ) from error
        chat = ChatFormat(tokenizer, settings.template, settings.system, delimiters=settings.delimiters)
        yield Completing(*shared, chat=chat, max_prompt=settings.max_prompt_tokens)


def _listing(client: Client, model: str) -> Row:
    """What the server says of the model. A name that it does not list is still tried, as servers have aliases."""
    try:
        [models] = client.call("/models", None, lambda body: {each["id"]: each for each in body["data"]})
    except Unanswered as error:
        if not (model and error.status in (404, 405, 501)):
            raise
        models = {}
    if len(models) == 1:
        return dict(*models.values())
    if not model:
        raise PonderError(f"The server has {len(models)} models. Name one with --model: {', '.join(list(models)[:20])}")
    return dict(models.get(model, {}))
