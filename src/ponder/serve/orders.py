"""From a request to the samples that it calls for, or to a refusal."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

from ponder.core.errors import PonderError
from ponder.core.records import Sampling
from ponder.core.seeds import derive_seed
from ponder.models.chat import ANSWER_OPEN, ChatFormat
from ponder.serve.outlet import Outlet
from ponder.serve.protocol import ChatRequest, CompletionRequest, Refusal, Request
from ponder.serve.sample import Sample
from ponder.serve.settings import ServeSettings
from ponder.thinking.budget import Budget, closing_tokens
from ponder.thinking.sweep import Sweep

ANSWER_SHARE, ANSWER_TOKENS = 4, 1024  # thinking leaves the answer a quarter of the reply, up to so many tokens
COLDEST = 1e-4  # below this temperature logits could overflow, and sampling is greedy in any case


class Backend(Protocol):
    chat: ChatFormat
    context: int
    vocabulary: int
    slots: int

    def start(self, samples: Sequence[Sample]) -> None: ...

    def run(self) -> None:
        """Write samples until it is closed."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Orders:
    settings: ServeSettings
    backend: Backend
    efforts: dict[str, int]

    def of_chat(self, request: ChatRequest) -> list[list[Sample]]:
        """For each choice, the samples that vote on it."""
        chat, votes = self.backend.chat, request.votes or 1
        self._count((request.n or 1) * votes, "votes" if votes > 1 else "n")
        with _blaming("messages"):
            prompt = chat.prompt([message.plain() for message in request.messages], self.backend.context)
        asked = min(filter(None, (request.max_tokens, request.max_completion_tokens)), default=None)
        name = "max_tokens" if asked == request.max_tokens else "max_completion_tokens"
        total = self._room(prompt, asked, ("messages", name))
        budget = self._budget(request, total)
        if request.top_logprobs and not request.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        stops = [*_listed(request.stop), *filter(None, [chat.stop_text])]
        samples = [
            self._sample(request, n, prompt, total, budget, Outlet(stops, wrapper=ANSWER_OPEN * bool(chat.stop_text)))
            for n in range((request.n or 1) * votes)
        ]
        self._ask_for_logprobs(samples, request.top_logprobs or 0 if request.logprobs else None)
        return [samples[start : start + votes] for start in range(0, len(samples), votes)]

    def of_completion(self, request: CompletionRequest) -> list[list[Sample]]:
        given = request.prompt
        prompts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        self._count(len(prompts) * (request.n or 1), "n" if request.n else "prompt")
        samples = []
        for each in prompts:
            with _blaming("prompt"):
                ids: list[int] = self.backend.chat.encode(each) if isinstance(each, str) else each
            if not ids or max(ids) >= self.backend.vocabulary:
                raise Refusal(400, f"A prompt needs tokens, with ids below {self.backend.vocabulary}.", "prompt")
            total = self._room(ids, request.max_tokens, ("prompt", "max_tokens"), usual=16)
            for n in range(request.n or 1):
                samples.append(self._sample(request, n, ids, total, None, Outlet(_listed(request.stop), raw=True)))
                samples[-1].echo = bool(request.echo)
        self._ask_for_logprobs(samples, request.logprobs)
        return [[sample] for sample in samples]

    def _sample(
        self, request: Request, number: int, prompt: list[int], total: int, budget: Budget | None, outlet: Outlet
    ) -> Sample:
        temperature = self.settings.temperature if request.temperature is None else request.temperature
        top_p = self.settings.top_p if request.top_p is None else request.top_p
        greedy = temperature < COLDEST or top_p == 0
        sampling = Sampling(0, 0) if greedy else Sampling(0, temperature, top_p, max(request.top_k or 0, 0))
        seed = derive_seed(secrets.randbits(63) if request.seed is None else request.seed, number)
        sweep = Sweep(prompt, seed, [budget], self.backend.chat, total, total)
        return Sample(sweep, sampling, outlet, raw=isinstance(request, CompletionRequest))

    def _ask_for_logprobs(self, samples: list[Sample], alternatives: int | None) -> None:
        if alternatives is not None and self.settings.url:
            raise Refusal(400, "logprobs are not passed on from the server behind this one.", "logprobs")
        for sample in samples:
            sample.alternatives = alternatives

    def _count(self, samples: int, param: str) -> None:
        if samples > self.settings.max_samples:
            raise Refusal(400, f"That is {samples} replies, and the limit is {self.settings.max_samples}.", param)

    def _room(self, prompt: list[int], asked: int | None, params: tuple[str, str], usual: int | None = None) -> int:
        """The most tokens that the reply may have."""
        context = self.backend.context
        if len(prompt) > (most := min(self.settings.max_prompt_tokens, context - 1)):
            message = f"The prompt is over the limit of {most} tokens."
            raise Refusal(400, message, params[0], "context_length_exceeded")
        if asked is None:
            return min(usual or self.settings.max_tokens or context, context - len(prompt))
        if len(prompt) + asked > context:
            message = f"The prompt's {len(prompt)} tokens and {asked} more are over the context, {context}."
            raise Refusal(400, message, params[1], "context_length_exceeded")
        return asked

    def _budget(self, request: ChatRequest, total: int) -> Budget | None:
        """Thinking ends early enough for the closing phrase and an answer to fit in the total."""
        settings, floor = self.settings, request.min_thinking_tokens
        asked = [
            total if request.thinking_token_budget == -1 else request.thinking_token_budget,
            self.efforts.get(request.reasoning_effort or ""),
        ]
        most = min((each for each in asked if each is not None), default=settings.budget)
        if most is None and not floor:
            return None
        budget = Budget(total if most is None else most, 0, settings.thinking, settings.closing, settings.extension)
        room = total - closing_tokens(self.backend.chat, budget)
        most = max(min(budget.most, room - max(min(room // ANSWER_SHARE, ANSWER_TOKENS), 1)), 0)
        if floor and floor > most:
            raise Refusal(
                400, f"The budget and max_tokens leave only {most} tokens of thinking.", "min_thinking_tokens"
            )
        return replace(budget, most=most, least=min(settings.min_thinking, most) if floor is None else floor)


def _listed(stop: str | list[str] | None) -> list[str]:
    return [stop] if isinstance(stop, str) else stop or []


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except PonderError as error:
        raise Refusal(400, str(error), param) from None
