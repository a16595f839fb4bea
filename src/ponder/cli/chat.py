"""ponder ask, for people: the reply as it is written, and the loop of a chat."""

import sys
from contextlib import redirect_stdout
from typing import Any

from rich.console import Console
from rich.text import Text

from ponder.cli.progress import live_progress, printable
from ponder.commands.asking import Chat
from ponder.core.errors import PonderError
from ponder.core.run import Row

CLOSED = {"budget": "closed at its budget", "loop": "closed in a loop", "eos": "closed to get an answer"}


def converse(values: dict[str, Any]) -> None:
    with redirect_stdout(sys.stderr), live_progress():
        chat = Chat(**values)
    with chat:
        if (values.get("question") or "").strip():
            return _turn(chat, values["question"])
        sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
        if sys.stdin.isatty():
            import readline  # noqa: F401 (it gives input() editing and history)

            _aside("Type a question. Ctrl-C stops a reply, and Ctrl-D leaves.\n")
        while True:
            try:
                question = input("> " if sys.stdin.isatty() else "").strip()
            except EOFError:
                return None
            try:
                if question:
                    _turn(chat, question)
            except (KeyboardInterrupt, PonderError) as error:
                if not sys.stdin.isatty():
                    raise
                _aside(f"\n{error}\n", "yellow")


def _turn(chat: Chat, question: str) -> None:
    """Standard output gets the answer alone. It is streamed to a terminal, unless a vote may yet replace it."""
    out, last = Console(file=sys.stdout, soft_wrap=True), ""
    streams = out.is_terminal and chat.settings.votes == 1

    def show(part: str, text: str) -> None:
        nonlocal last
        if part != "thinking" and not out.is_terminal:
            return
        if part != last and (text := text.lstrip()):
            _aside("\n" * bool(last))
            last = part
        if streams and part != "thinking":
            out.print(Text(printable(text)), end="")
        else:
            _aside(text)

    with redirect_stdout(sys.stderr):
        result = chat.say(question, show)
    _aside("\n" * bool(last))
    if not streams:
        out.print(Text(printable(result["response"])))
    _aside(_account(result) + "\n")


def _account(result: Row) -> str:
    parts = [f"{result['total_tokens']:,} tokens, {result['thinking_tokens']:,} of them thinking"]
    parts += [f"thinking {CLOSED[result['closed']]}"] if result["closed"] else []
    parts += ["cut off at --max-tokens"] if result["truncated"] else []
    if result["samples"] > 1:
        votes = [f"{each['answer'][:60]} ({each['count']})" for each in result["votes"]]
        silent = result["samples"] - sum(each["count"] for each in result["votes"])
        parts.append(
            f"votes of {result['samples']} samples: {', '.join(votes + [f'no answer ({silent})'] * bool(silent))}"
        )
    return f"[{'; '.join(parts)}]"


def _aside(text: str, style: str = "dim") -> None:
    Console(stderr=True, soft_wrap=True).print(Text(printable(text), style), end="")
