"""Copies of the metrics for TensorBoard and Weights & Biases."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from ponder.core.disk import writing
from ponder.core.errors import PonderError
from ponder.core.run import Row, RunFolder, read_toml
from ponder.core.seeds import derive_seed

Track = Callable[[int, Row], None]


def require(trackers: Sequence[str]) -> None:
    for name in trackers:
        if not find_spec(name):
            raise PonderError(f"--track {name} needs a package that is not installed: pip install {name}")


@contextmanager
def tracking(trackers: Sequence[str], folder: RunFolder, resumed_at: int) -> Iterator[Track]:
    with ExitStack() as stack:
        if trackers:
            stack.enter_context(writing(folder.path))
        sinks = [stack.enter_context(_SINKS[name](folder, resumed_at)) for name in trackers]

        def track(step: int, values: Row) -> None:
            for sink in sinks:
                sink(step, {k: v for k, v in values.items() if isinstance(v, int | float) and k != "step"})

        yield track


@contextmanager
def _tensorboard(folder: RunFolder, resumed_at: int) -> Iterator[Track]:
    from torch.utils.tensorboard import SummaryWriter

    def sink(step: int, values: Row) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    # Purging hides the steps that a killed run logged after its last checkpoint.
    with SummaryWriter(folder.path / "tensorboard", purge_step=resumed_at + 1 if resumed_at else None) as writer:
        yield sink


@contextmanager
def _wandb(folder: RunFolder, resumed_at: int) -> Iterator[Track]:
    import wandb

    config, path = read_toml(folder.path / "config.toml"), folder.path.resolve()
    identity = f"{derive_seed(str(path), repr(config['run']['contents']), config['seed']):x}"
    try:
        run = wandb.init(dir=path, name=path.name, id=identity, resume="allow", config=config, allow_val_change=True)
    except wandb.errors.Error as error:
        raise PonderError(f"Weights & Biases did not start: {error}") from error
    with run:
        run.define_metric("*", step_metric="step")
        yield lambda step, values: run.log({"step": step, **values})


_SINKS = {"tensorboard": _tensorboard, "wandb": _wandb}
