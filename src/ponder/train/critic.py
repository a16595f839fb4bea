"""PPO's value model: a second copy of the policy, which predicts the return before each token."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ponder.core.records import Sampling
from ponder.models.policy import Policy
from ponder.train.batch import Example
from ponder.train.batching import Batching
from ponder.train.optimiser import Optimiser
from ponder.train.passes import Passes


class Critic(Passes):
    def __init__(self, body: Policy, batching: Batching, max_grad_norm: float) -> None:
        with torch.no_grad():
            states = body.states([[0]])[0]
        body.rest()
        precision = torch.promote_types(states.dtype, torch.float32)
        self.head = nn.Linear(states.shape[-1], 1, device=body.device, dtype=precision)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)
        self.optimiser = Optimiser(body.trainable() | dict(self.head.named_parameters("value")), max_grad_norm)
        super().__init__(body, Sampling(1), batching, self.optimiser.discard)

    def predict(self, states: Tensor, tokens: Tensor) -> Tensor:
        values: Tensor = self.head(states.to(self.dtype))[:, 0]
        return values

    def fit(self, examples: Sequence[Example], returns: Tensor, lr: float) -> float | None:
        """One update on half the mean squared error, which it returns."""

        def loss(values: Tensor, places: Tensor | slice) -> Tensor:
            return (values - returns[places]).square().sum() / (2 * len(returns))

        error = loss(self.run(examples, loss), slice(None))
        return None if self.optimiser.update(lr) is None else float(error)
