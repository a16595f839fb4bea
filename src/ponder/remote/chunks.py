"""A response of either endpoint, or one event of its stream, in one shape."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any


@dataclass(frozen=True)
class Chunk:
    text: str = ""
    reasoning: str = ""
    finish: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    likeliest: list[list[float]] = field(default_factory=list)  # for each token, the highest log-probabilities
    names: list[str] = field(default_factory=list)  # of those tokens
    ids: list[int] = field(default_factory=list)  # if the server gives them

    @property
    def confidences(self) -> list[float | None]:
        return [-fmean(each) if each else None for each in self.likeliest]


def read_event(event: Any) -> Chunk:
    if event.get("error"):
        raise ValueError(str(event["error"]))
    usage = event.get("usage") or {}
    if not event["choices"]:
        return Chunk(usage=usage)
    choice = event["choices"][0]
    if (finish := choice.get("finish_reason")) in ("abort", "error", "content_filter"):
        raise ValueError(f"it ended with {finish}")
    message = choice.get("message") or choice.get("delta") or {}
    text = choice.get("text") or message.get("content") or ""
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    (text + reasoning).encode()  # raises unless both are text
    chances = choice.get("logprobs") or {}
    # Chat lists tokens as objects. For completions, vLLM and SGLang give a mapping for each token.
    tops = [[top["logprob"] for top in each.get("top_logprobs") or ()] for each in chances.get("content") or ()]
    tops = tops or [list((each or {}).values()) for each in chances.get("top_logprobs") or ()]
    likeliest = [[float(value) for value in each if value is not None] for each in tops]
    names = [each.get("token", "") for each in chances.get("content") or ()] or chances.get("tokens") or []
    ids = choice.get("token_ids") or [each["id"] for each in chances.get("content") or () if "id" in each]
    return Chunk(text, reasoning, finish, usage, likeliest, names, list(map(int, ids)))


def read_whole(response: Any) -> Chunk:
    chunk = read_event(response)
    if not chunk.finish or not {"message", "text"} & response["choices"][0].keys():
        raise ValueError("it has no finished choice")
    return chunk
