"""A loaded model, with the fastest way of running it that is exact."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from ponder.core.events import log
from ponder.core.seeds import derive_seed
from ponder.models import adapters, attention, experts, fused, linear, positions, probe, shortcuts, stacks
from ponder.models.chat import ChatFormat
from ponder.models.compiled import chain, nibbles
from ponder.models.device import emulates
from ponder.models.head import Head, candidate_heads
from ponder.models.tree import Tree, merge
from ponder.models.tree_plan import TreePlan


class Policy:
    """The one set of weights that both samples and learns."""

    sharded = False

    def __init__(self, model: Any, chat: ChatFormat) -> None:
        self.model = model.eval()  # for good: dropout would part the trainer from the sampler
        self.chat = chat
        self.core = model.get_base_model() if adapters.is_adapted(model) else model
        self.config = self.core.config.get_text_config()
        self.switch = positions.switch(self.config)  # no pass may mix sequences up to this length with longer ones
        self.device: torch.device = self.core.device
        self.fallback: str | None = None  # why stock attention runs in place of ponder's, if it does
        self._stock_attention = self.core.config._attn_implementation
        self._unfused: shortcuts.Forwards = {}  # the stock forward functions of fused layers, which need a plan

        self.sample = probe.Sample(self.core)
        self.vocabulary: int = self.sample.logits[0].shape[-1]
        self.backbone, self.head = self._split()
        self.splits = self.backbone is not self.core  # whether logits can be made a few at a time
        if reason := probe.obstacle(self.config):
            self.fall_back(reason)
        elif not self.core.is_backend_compatible():
            self.fall_back("its attention cannot be replaced")
        elif not self.splits:
            self.fall_back("its output layer cannot run apart from the rest")
        else:
            self.core.set_attn_implementation(attention.NAME)
            if reason := self.sample.fault("packed", self._packed_logits):
                self.fall_back(reason)
        self.speed_up("products", {**linear.compiled(self.core), **nibbles.forwards(self.core)})
        if not self.fallback:
            self._unfused = self.speed_up("layers", fused.layers(self.core))
        self.speed_up("norms", shortcuts.fused_norms(self.core))
        self.speed_up("experts' adapters", experts.adapted(self.core), of_adapters=True)
        if not emulates(self.core.get_input_embeddings().weight):
            self.speed_up("adapters", shortcuts.fused_adapters(self.core), of_adapters=True)

    @property
    def context(self) -> int | None:
        """The most tokens that a sequence may have, if the model has such a limit."""
        return positions.context(self.config)

    def fall_back(self, reason: str) -> None:
        log.warning("%s runs on the slower stock cache: %s.", type(self.core).__name__, reason)
        self.fallback = reason
        self.core.set_attn_implementation(self._stock_attention)
        shortcuts.replace(self._unfused)
        self._unfused = {}

    def speed_up(self, what: str, forwards: shortcuts.Forwards, *, of_adapters: bool = False) -> shortcuts.Forwards:
        """Use these forward functions from now on, if the logits stay the stock model's. Returns those replaced."""
        check = partial(self.sample.fault_beside, checked=self._packed_logits) if of_adapters else self.sample.fault
        if forwards and (reason := check("fused", shortcuts.replaced(forwards)(self._packed_logits))):
            log.warning("The %s run unfused, which is slower: %s.", what, reason)
            return {}
        return shortcuts.replace(forwards)

    def packed(self) -> shortcuts.Forwards:
        """For sampling on a CPU, from the weights as they are now."""

        def fuse(join: fused.Join) -> shortcuts.Forwards:
            return {**fused.layers(self.core, join), **chain.forwards(self.backbone, join)} if self._unfused else {}

        return {**linear.packed(self.core, fuse), **shortcuts.fixed_magnitudes(self.core)}

    def stacked(self) -> shortcuts.Forwards:
        """For sampling on a GPU, with the adapters as they are now."""
        return fused.layers(self.core, stacks.in_place) if self._unfused else {}

    def run(self, tokens: Tensor, **arguments: Any) -> Tensor:
        """What the head takes, as [batch, tokens, width]."""
        # A cache made by default would let packed sequences see each other.
        states: Tensor = self.backbone(input_ids=tokens, **{"use_cache": False, **arguments})[0]
        return states

    def states(
        self, sequences: Sequence[list[int]], past: Sequence[Tensor] = ()
    ) -> tuple[Tensor, Sequence[Sequence[int]]]:
        """States as [rows, width], and for each sequence the row of each of its tokens.

        Off the fallback, all may follow a prefix whose `keys_and_values` are given.
        """
        if self.fallback:
            # In a causal model, padding on the right is never seen.
            width = max(map(len, sequences))
            padded = [sequence + sequence[-1:] * (width - len(sequence)) for sequence in sequences]
            rows = [range(i * width, i * width + len(sequence)) for i, sequence in enumerate(sequences)]
            return self.run(self.tensor(padded)).flatten(0, 1), rows
        tree = merge(sequences)
        return self.run_tree(tree, TreePlan(tree, self.device, past)), tree.paths

    def keys_and_values(self, tokens: list[int]) -> list[Tensor]:
        tree = merge([tokens])
        self.run_tree(tree, plan := TreePlan(tree, self.device, record=True))
        return plan.recorded or []

    def run_tree(self, tree: Tree, plan: TreePlan) -> Tensor:
        positions = self.tensor([tree.positions]) + plan.start
        return self.run(self.tensor([tree.tokens]), position_ids=positions, plan=plan)[0]

    def tensor(self, values: Sequence[Any]) -> Tensor:
        # A copy from ordinary memory may wait for all that a GPU has queued.
        gpu = self.device.type == "cuda"
        return torch.tensor(values, pin_memory=gpu).to(self.device, non_blocking=gpu)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def reached(self, tokens: list[int]) -> set[str]:
        """The weights that a backward pass from these tokens gives a gradient. None of it is kept."""
        names = set()

        def note(name: str, weight: Tensor) -> None:
            names.add(name)
            weight.grad = None

        with ExitStack() as hooks:
            for name, weight in self.trainable().items():
                hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(note, name)))
            self.states([tokens])[0].sum().backward()
        return names

    @contextmanager
    def gathered(self) -> Iterator["Policy"]:
        """The policy with all of its weights on this device, as they are now."""
        yield self

    def rest(self) -> None:
        """Called after a pass, before any weight changes."""

    def fingerprint(self) -> str:
        """A hash of the template and of a spread of every weight, to tell this model from a changed one."""
        return f"{derive_seed(str(self.chat.tokenizer.chat_template), adapters.fingerprint(self.model.parameters())):x}"

    def save(self, folder: Path) -> None:
        """Write what transformers, or peft for an adapter, can load with no help."""
        try:
            self.core.generation_config.validate(strict=True)
        except ValueError:  # transformers loads settings that contradict each other, but refuses to save them
            self.core.generation_config = GenerationConfig(pad_token_id=self.chat.tokenizer.pad_token_id)
        self.core.generation_config.eos_token_id = self.chat.stop_ids
        if adapters.is_adapted(self.model):
            adapters.save(self.model, folder)
        else:
            self.model.save_pretrained(folder)
        self.core.generation_config.save_pretrained(folder)
        try:
            self.chat.tokenizer.save_pretrained(folder)
        except Exception as error:  # the tokenizers library reports a full disk as a bare Exception
            raise OSError(error) from error

    def _split(self) -> tuple[Any, Head]:
        """The backbone and a head that together give the stock logits; failing that, the whole model."""
        backbone = self.core.base_model
        if backbone is self.core:  # Llama 4 gives the wrong name for its own
            backbone = getattr(self.core, "model", backbone)

        def logits(head: Head, tokens: Tensor) -> Tensor:
            return head(backbone(input_ids=tokens, use_cache=False)[0])

        for head in candidate_heads(self.core):
            if not self.sample.fault_of_head(partial(logits, head)):
                return backbone, head
        return self.core, Head(nn.Identity())

    def _packed_logits(self, sequences: list[list[int]]) -> list[Tensor]:
        states, rows = self.states(sequences)
        return [self.head(states[list(each)]) for each in rows]
