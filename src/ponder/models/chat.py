"""One prompt format for training, evaluation and serving."""

import json
import math
import re
import secrets
from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ponder.core.errors import PonderError
from ponder.core.records import DELIMITERS, THINK_CLOSE, THINK_OPEN, Message, Problem, Reply, Trace
from ponder.models.pieces import Pieces

ANSWER_OPEN, ANSWER_CLOSE = "<answer>", "</answer>"
PLAIN = (
    "Below, a user asks a question and an assistant solves it. The assistant works the problem out between "
    "<think> and </think>, and then gives only the result between <answer> and </answer>.\n"
    "User: {question}\nAssistant:"
)
_MARK = "ponder0marker"
_BREAK = f"\ue000{secrets.token_hex(8)}\ue000"
_QUESTION = re.compile(r"\{\{ *question *\}\}|\{question\}")
_THINKING_ON = "{%- set enable_thinking = enable_thinking | default(true) %}"


class ChatFormat:
    """Turns messages into ids and ids into replies.

    The format is kept as the tokenizer's chat template, so a saved model prompts the same way in other tools.
    """

    def __init__(
        self,
        tokenizer: Any,
        template: str = "auto",
        system: str | None = None,
        eos: Iterable[int] = (),
        delimiters: tuple[str, str] = DELIMITERS,
        embedded: float = math.inf,
    ) -> None:
        """`embedded` is how many tokens the model can read, which may be fewer than its tokenizer has."""
        self.tokenizer, self.embedded = tokenizer, embedded
        self.system, self.delimiters = system, delimiters
        self._pieces = Pieces(tokenizer)
        if template == "chat" and not tokenizer.chat_template:
            raise PonderError("This model has no chat template. Use --template plain, or name a file.")
        if template not in ("auto", "chat") or not tokenizer.chat_template:
            self._adopt(PLAIN if template in ("auto", "plain") else _read_template(template))

        if THINK_CLOSE in self._lead_in() and _THINKING_ON not in tokenizer.get_chat_template():
            # This template shuts thinking off unless it is asked, so make asking its default.
            tokenizer.chat_template = _THINKING_ON + tokenizer.get_chat_template()
        tail = self._lead_in()
        self.opens_thinking = tail.rfind(delimiters[0]) > tail.rfind(delimiters[1])
        self.end_id = self._end_of_turn()
        self.stop_ids = sorted({self.end_id, tokenizer.eos_token_id, *eos} - {None})
        # A base model does not know when its turn is over.
        self.stop_text = ANSWER_CLOSE if ANSWER_CLOSE in str(tokenizer.chat_template) else None

    def render(self, messages: list[Message], *, reply_next: bool = True) -> str:
        if self.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=reply_next)
        except Exception as error:  # a template is a program, and can fail in any way
            raise PonderError(f"The chat template failed: {error}") from error
        return str(text)

    def prompt(self, messages: list[Message], enough: float = math.inf) -> list[int]:
        """A marker that is typed in a message stays text: it is encoded in two parts, so it cannot be one token.

        A prompt that has passed `enough` tokens may be left unfinished.
        """
        broken = [
            each | {"content": self._markers.sub(partial(self._broken, each), each["content"])} for each in messages
        ]
        first, *rest = self.render(broken).split(_BREAK)
        tokens = self.encode(first)
        for part in rest:
            if len(tokens) > enough:
                break
            tokens += self.continuation(part, "\n")
        return tokens

    def completion(self, messages: list[Message], response: str, finished: bool = True) -> list[int]:
        """The ids that follow the prompt when a model gives this response and, if it is finished, ends its turn.

        The response bypasses the template, since many templates delete an assistant's reasoning.
        """
        prompt, response = self.render(messages), response.strip()
        if self.opens_thinking:
            response = response.removeprefix(THINK_OPEN).lstrip()
        response = response.replace(THINK_CLOSE, self.delimiters[1]).replace(THINK_OPEN, self.delimiters[0])
        if prompt.endswith(":"):
            response = f" {response}"
        return [*self.continuation(response, prompt), *[self.end_id] * finished]

    def continuation(self, text: str, before: str = "0") -> list[int]:
        # Some tokenizers spell a word differently at the start of a text, so encode it in place if possible.
        start, whole = self.encode(before), self.encode(before + text)
        return whole[len(start) :] if whole[: len(start)] == start else self.encode(text)

    def reply(self, problem: Problem, trace: Trace) -> Reply:
        text = with_usual_tags(self.decode(trace.tokens[:-1] if trace.stop == "eos" else trace.tokens), self.delimiters)
        cut = len(with_usual_tags(self.decode(trace.tokens[: trace.answer_at]), self.delimiters))
        return Reply(problem, text, trace.tokens, self.opens_thinking, trace.stop != "length", cut, bool(trace.closed))

    def piece(self, token: int) -> bytes:
        return self._pieces[token]

    def decode(self, tokens: list[int]) -> str:
        # Special tokens stay: in some vocabularies </think> is one.
        return str(self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def encode(self, text: str) -> list[int]:
        # The template alone decides whether a prompt starts with BOS.
        tokens = list(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
        if (last := max(tokens, default=0)) >= self.embedded:
            raise PonderError(
                f"The tokenizer has the token {self.decode([last])!r}, and the model has no embedding for it. "
                "Save the model or its adapter with the resized embeddings, or use its original tokenizer."
            )
        return tokens

    def _broken(self, message: Message, marker: re.Match[str]) -> str:
        own = message["role"] == "assistant" and marker[0] in self.delimiters  # which the template may look for
        return marker[0] if own else marker[0][0] + _BREAK + marker[0][1:]

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        """Added tokens, special or not: DeepSeek's roles are not."""
        names = [each.content for each in self.tokenizer.added_tokens_decoder.values() if len(each.content.strip()) > 1]
        return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")

    def _adopt(self, text: str) -> None:
        tokenizer = self.tokenizer
        tokenizer.chat_template = _as_jinja(text) if _QUESTION.search(text) else text
        wants_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        if wants_bos and self.prompt([{"role": "user", "content": "a"}])[:1] != [tokenizer.bos_token_id]:
            tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template

    def _lead_in(self) -> str:
        """What stands between a question and the reply to it."""
        _, found, tail = self.render([{"role": "user", "content": _MARK}]).rpartition(_MARK)
        if not found:
            raise PonderError("The template leaves the question out. It needs {question}, or Jinja's messages.")
        return tail

    def _end_of_turn(self) -> int:
        turn = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]
        _, found, tail = self.render(turn, reply_next=False).rpartition(_MARK)
        added = self.tokenizer.added_tokens_decoder
        ends = [token for token in self.encode(tail) if found and token in added and added[token].special]
        end = ends[0] if ends else self.tokenizer.eos_token_id
        if end is None:
            raise PonderError("Neither the template nor the tokenizer has a token that ends a reply.")
        return int(end)


def with_usual_tags(text: str, delimiters: tuple[str, str]) -> str:
    return text.replace(delimiters[1], THINK_CLOSE).replace(delimiters[0], THINK_OPEN)


def _read_template(name: str) -> str:
    try:
        return Path(name).read_text(encoding="utf-8-sig").removesuffix("\n")
    except (OSError, UnicodeError) as error:
        raise PonderError(f"--template takes auto, chat, plain or a UTF-8 file: {error}") from error


def _as_jinja(text: str) -> str:
    """A chat template from plain text in which {question} stands for the user's message."""
    pieces = [json.dumps(piece, ensure_ascii=False) for piece in _QUESTION.split(text)]
    gap = " " if text.endswith(":") else ""
    return (
        "{% for m in messages %}"
        "{% if m.role == 'user' %}{{ " + " + m.content + ".join(pieces) + " }}"
        "{% elif m.role == 'assistant' %}{{ '" + gap + "' + m.content + eos_token }}"
        "{% else %}{{ m.content + '\\n' }}{% endif %}"
        "{% endfor %}"
    )
