"""The run folder: its lock, its settings, and its logs."""

import json
import re
import tomllib
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import blake2b
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
from filelock import FileLock, Timeout

from ponder.core import team
from ponder.core.defaults import BY_MACHINE
from ponder.core.disk import PARTIAL, append_lines, replacing, whole_lines, writing
from ponder.core.errors import OtherRun, PonderError
from ponder.core.fields import Settings, flag

FORMAT = 2
PROBE = f".shared{PARTIAL}"
LOGS = ("metrics", "samples", "evaluations")
PLANNED = {"kv_gb", "batch_tokens", "recompute", "recompute_above"}  # from the memory that is free
# These say how a run is carried out, not what it computes, so a resumed run may change them.
FREE = {"out", "device", "save_every", "eval_every", "track", "patience"}
FREE |= {"memory", *PLANNED, "concurrency", "retries", "timeout", "skip_failed", "scorer"}
FREE |= {"devices", "parallel", "rank_timeout"}
EXTENDABLE = {"steps", "epochs", "samples"}

Row = dict[str, Any]
S = TypeVar("S", bound=Settings)


class RunFolder:
    """Of several ranks, the first writes for all."""

    def __init__(self, path: Path, command: str) -> None:
        self.path, self.command = path, command
        self._defaults: list[str] = []

    def keep_defaults(self, settings: S) -> S:
        """The settings, with the defaults that this run took from the machine on which it began."""
        taken, left_open = self.defaults(), [name for name in BY_MACHINE if getattr(settings, name, 0) is None]
        self._defaults = sorted({*taken, *left_open})
        return settings.model_copy(update={name: taken[name] for name in left_open if name in taken})

    def defaults(self) -> Row:
        config = self.earlier()
        return {name: config[name] for name in config.get("run", {}).get("defaults", ()) if name in config}

    def begin(self, settings: Settings, contents: Mapping[str, str]) -> None:
        """Record the resolved settings, and hashes of what they name. A used folder must agree with both."""
        check_ranks_agree(settings, contents, FREE)
        self._begin(settings, contents)

    @team.leading
    def _begin(self, settings: Settings, contents: Mapping[str, str]) -> None:
        self.check(settings, contents)
        if (self.path / "model").exists() and not self.checkpoints():
            raise OtherRun(
                f"{self.path} has lost its checkpoint, so it cannot be extended. "
                "Pass it as --model to a run with another --out."
            )
        versions = {name: version(name) for name in ("ponder", "torch", "transformers", "peft")}
        run = {"format": FORMAT, "command": self.command, "versions": versions, "contents": dict(contents)}
        run |= {"defaults": self._defaults}
        with replacing(self.path / "config.toml") as draft:
            draft.write_text(tomli_w.dumps({**_plain(settings), "run": run}), encoding="utf-8")

    @team.leading
    def check(self, settings: Settings, contents: Mapping[str, str] | None = None) -> None:
        """Refuse what differs from the folder's run. Before `contents` are known, open settings are not compared."""
        if not (old := self.earlier()):
            return
        run, new = old.pop("run"), _plain(settings)
        if new.get("model") == "":  # a server has yet to say
            del new["model"]
        if run["command"] != self.command:
            raise OtherRun(f"{self.path} holds a run of ponder {run['command']}. Choose another --out.")
        if self.command in ("curate", "run"):
            return  # the one is worked out afresh, and the other's stages check for themselves
        # A setting that is newer than the run had its default there.
        fields = type(settings).model_fields
        old = {name: new[name] for name in new if getattr(settings, name) == fields[name].default} | old
        free = FREE | settings.free
        differences = [
            f"  {flag(name)}: was {old.get(name)!r}, now {new.get(name)!r}"
            for name in (new if contents is None else old | new)
            if name not in free and old.get(name) != new.get(name) and not self._extends(name, old, new)
        ]
        if differences:
            lines = [f"{self.path} holds a run with other settings:", *differences]
            raise OtherRun("\n".join([*lines, "Repeat its settings to resume it, or choose another --out."]))
        changed = [flag(name) for name, digest in (contents or {}).items() if run["contents"].get(name) != digest]
        # A reward function that crashed a run has to be mended before the run can go on.
        if changed and (changed != ["--reward"] or self.summary()):
            raise OtherRun(
                f"The contents of {' and '.join(changed)} have changed since the run in {self.path} began. "
                "Restore them, or choose another --out."
            )

    def earlier(self) -> Row:
        """The config, unless the run failed before its first step and so has nothing to protect."""
        old = self.config()
        work = self.log("samples" if old and old["run"]["command"] in ("eval", "sample") else "metrics")
        return {} if work.exists() and not work.stat().st_size and not self.summary() else old

    def _extends(self, name: str, old: Row, new: Row) -> bool:
        if name in ("model", "data", "eval_data", "mix") and _moved(old.get(name), new.get(name)):
            return True  # their contents are compared in any case
        # An unfinished evaluation may also shrink, or a mistyped extension would have to be seen through.
        shrinks = self.command == "eval" and not self.summary()
        if name == "budgets" and self.command == "eval":
            return bool(old[name] and new[name]) and (shrinks or set(old[name]) <= set(new[name]))
        return name in EXTENDABLE and name in old and (shrinks or bool(new.get(name, 0) > old[name]))

    @team.leading
    def append(self, log: str, rows: Iterable[Row]) -> None:
        self.append_own(log, rows)

    def append_own(self, log: str, rows: Iterable[Row]) -> None:
        """Without waiting for the other ranks. Each but the first has a file of its own, until `merge`."""
        path = self.log(f"{log}.rank-{team.rank()}" if team.rank() else log)
        append_lines(path, (json.dumps(row).encode() + b"\n" for row in rows))

    @team.leading
    def merge(self, log: str) -> None:
        """Move the ranks' whole lines into the log. If that is cut short, doing it again doubles none."""
        if parts := sorted(self.path.glob(f"{log}.rank-*.jsonl")):
            self.reopen(log)
            known = {blake2b(line).digest() for line in whole_lines(self.log(log))}
            lines = (line for part in parts for line in whole_lines(part))
            append_lines(self.log(log), (line for line in lines if blake2b(line).digest() not in known))
            with writing(self.path):
                for part in parts:
                    part.unlink()

    @team.leading
    def rewrite(self, log: str, rows: Iterable[Row]) -> None:
        with replacing(self.log(log)) as draft, draft.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def read(self, log: str) -> Iterator[Row]:
        """A log's whole lines. A run that is live, or was killed, may have written only a part of its last."""
        for number, line in enumerate(whole_lines(self.log(log)) if self.log(log).exists() else (), 1):
            try:
                yield from [json.loads(line)] if line.strip() else []
            except ValueError as error:
                raise PonderError(f"Line {number} of {self.log(log)} is damaged: {error}") from error

    @team.leading
    def reopen(self, log: str) -> None:
        """Go on from every whole line of a log, and withdraw the summary."""
        with writing(self.path), self.log(log).open("a+b") as file:
            (self.path / "summary.json").unlink(missing_ok=True)
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))

    @team.leading
    def sizes(self) -> dict[str, int]:
        return {log: self.log(log).stat().st_size for log in LOGS}

    @team.leading
    def rewind(self, sizes: Mapping[str, int]) -> None:
        """Cut the logs back to these sizes, and withdraw the summary: the run is under way again."""
        with writing(self.path):
            (self.path / "summary.json").unlink(missing_ok=True)
            for log in LOGS:
                with self.log(log).open("ab") as file:
                    if file.tell() < sizes.get(log, 0):
                        raise PonderError(f"{file.name} is shorter than its checkpoint says. Restore it to resume.")
                    file.truncate(sizes.get(log, 0))

    def summary(self) -> Row | None:
        """What a finished run reported."""
        path = self.path / "summary.json"
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None

    @team.leading
    def finish(self, summary: Row) -> Row:
        with replacing(self.path / "summary.json") as draft:
            draft.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
        return summary

    def log(self, name: str) -> Path:
        return self.path / f"{name}.jsonl"

    def checkpoints(self) -> list[Path]:
        """Those that are whole: a folder each or, in format 1, a file."""
        paths = self.path.glob("checkpoints/step-*")
        return [path for path in paths if re.fullmatch(r"step-\d+(\.safetensors)?", path.name)]

    def config(self) -> Row:
        """The settings that the run began with, or nothing in a new folder."""
        path = self.path / "config.toml"
        config = read_toml(path) if path.exists() else {}
        run = config.get("run")
        if not (isinstance(run, dict) and {"format", "command"} <= run.keys()):
            if any(each.name not in (".lock", PROBE, f"config.toml{PARTIAL}") for each in self.path.iterdir()):
                raise OtherRun(f"{self.path} is neither empty nor a run folder. Choose another --out.")
        elif run["format"] > FORMAT:
            raise PonderError(f"{self.path} was written by a newer ponder. Upgrade to open it.")
        return config


@contextmanager
def open_run(out: str, command: str, settings: Settings) -> Iterator[RunFolder]:
    """The folder, held against other processes. The system drops the lock when a process dies."""
    folder = RunFolder(Path(out).expanduser(), command)
    lock = FileLock(folder.path / ".lock", blocking=False)

    @team.leading
    def claim() -> None:
        with writing(folder.path):
            folder.path.mkdir(parents=True, exist_ok=True)
            folder.config()  # before the lock file is left in a folder that is not ours
            try:
                lock.acquire()
            except Timeout:
                raise PonderError(f"Another process is using {out}. Wait for it, or choose another --out.") from None

    try:
        claim()
        if team.size() > 1:
            _require_shared(folder.path / PROBE)
        folder.merge("samples")
        folder.check(settings)
        yield folder
    finally:
        lock.release()


def _require_shared(probe: Path) -> None:
    """Ranks write their own shards and samples, and with a disk for each node those would be lost."""
    mark = team.gather(uuid.uuid4().bytes)[0]
    with writing(probe):
        team.leading(probe.write_bytes)(mark)
        # Listing the folder makes NFS look again.
        seen = team.gather(probe in probe.parent.glob("*") and probe.read_bytes() == mark)
        team.leading(probe.unlink)()
    if not all(seen):
        raise PonderError(f"Rank {seen.index(False)} cannot see {probe.parent}. Put --out on a disk that all share.")


def trained_run(path: Path) -> Path:
    """The folder itself or, for a finished recipe, that of the last model that it trained."""
    summary = (RunFolder(path, "").summary() if (path / "config.toml").is_file() else None) or {}
    if "stages" not in summary:
        return path
    trained = [step["name"] for step in summary.get("steps", ()) if step["command"] in ("sft", "grpo")]
    return path / (trained[-1] if trained else "grpo")  # which is the demo's


def read_toml(path: Path) -> Row:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise PonderError(f"Cannot read {path}: {error}") from error


def _moved(old: Any, new: Any) -> bool:
    """Whether a path is gone, and one of the same name stands in for it."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(was == now or _moved(was, now) for was, now in zip(old, new, strict=True))
    paths = [Path(each) for each in (old, new) if isinstance(each, str) and Path(each).is_absolute()]
    return len(paths) == 2 and paths[0].name == paths[1].name and not paths[0].exists()


def check_ranks_agree(settings: Settings, contents: Mapping[str, str], free: set[str]) -> None:
    own = {name: (value, contents.get(name)) for name, value in _plain(settings).items() if name not in free}
    first, *others = team.gather(own)
    for rank, theirs in enumerate(others, 1):
        for name in (name for name in first | theirs if first.get(name) != theirs.get(name)):
            raise PonderError(f"Rank {rank} has another {flag(name)} than rank 0. Give every node the same.")


def _plain(settings: Settings) -> Row:
    """The settings as TOML holds them: a function goes by its name, and what is unset is left out."""

    def name(function: Any) -> str:
        function = getattr(function, "func", function)
        return f"{function.__module__}:{getattr(function, '__name__', type(function).__name__)}"

    return dict(json.loads(json.dumps(settings.model_dump(exclude_none=True), default=name)))
