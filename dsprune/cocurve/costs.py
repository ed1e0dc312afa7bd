"""The work of each pass over a model, from which a stage's time is foretold.

A cost is about a count of multiply-adds. It need only be roughly right between kinds of work, whose rates are measured.
"""

from dataclasses import dataclass

from dsprune.console import UNWATCHED, Meter, Task
from dsprune.models.architecture import Architecture

# For each cube of a sublayer's features. Both are done in float32.
_ELIMINATING, _SOLVING = 8, 1
_ATTENDING = 4  # to a cache, whose reading no other row shares


def token_costs(model: Architecture, length: int) -> list[float]:
    """Of writing a token at each position."""
    weights = model.block_parameters + model.vocabulary * model.hidden_size
    attention = _ATTENDING * 2 * model.head_dim * sum(layer.heads for layer in model.layers)
    return [weights + attention * position for position in range(length)]


@dataclass(frozen=True)
class Pass:
    """Forward through the sublayers, through the output head, and perhaps back."""

    forward: Task = UNWATCHED
    head: Task = UNWATCHED
    backward: Task = UNWATCHED

    def part(self, share: float) -> "Pass":
        return Pass(self.forward.part(share), self.head.part(share), self.backward.part(share))

    def skip(self) -> None:
        for task in self.forward, self.head, self.backward:
            task.skip()


UNWATCHED_PASS = Pass()


@dataclass(frozen=True)
class Costs:
    """Plans tasks on a meter, for the model that is left of `dense` at a sparsity."""

    meter: Meter
    dense: Architecture
    sparsity: float = 0
    title: str = ""  # begins each task's label

    def forward(self, tokens: float, label: str) -> Task:
        return self._task("forward", tokens * self._weights, f"{label}, sublayer")

    def scoring(self, tokens: float, label: str) -> Pass:
        return Pass(self.forward(tokens, label), self._task("heads", tokens * self._heads, f"{label}, batch"))

    def walk(self, tokens: float, eliminating: bool) -> Pass:
        eliminations = tokens * self._features(2) + _ELIMINATING * self._features(3)
        return Pass(
            self.forward(tokens, "forward pass"),
            self._task("heads", tokens * self._heads, "drawing labels, batch"),
            self._task("backward", 2 * tokens * self._weights + eliminating * eliminations, "backward pass, sublayer"),
        )

    def replays(self, tokens: float, count: int, label: str, logits: float = 1) -> Pass:
        """`count` changes, each run from its place to the model's end, and through a share `logits` of the head."""
        return Pass(
            self._task("replay", tokens * self._weights * (1 + count / 2), f"{label}, sublayer"),
            self._task("outcomes", tokens * self._heads * (1 + logits * count), f"{label}, batch"),
        )

    def refit(self, tokens: float, descending: bool, label: str = "refit") -> Task:
        per_token = self.dense.block_parameters + (2 + 3 * descending) * self._weights + self._features(2)
        cost = tokens * per_token + _SOLVING * self._features(3)
        return self._task("refit" if descending else "solve", cost, f"{label}, sublayer")

    def _task(self, kind: str, cost: float, label: str) -> Task:
        return self.meter.task(kind, cost, self.title + label)

    @property
    def _weights(self) -> float:
        return (1 - self.sparsity) * self.dense.block_parameters

    @property
    def _heads(self) -> float:
        """Two products with the output head."""
        return 2 * self.dense.vocabulary * self.dense.hidden_size

    def _features(self, power: int) -> float:
        widths = [width for layer in self.dense.layers for width in (layer.ffn, layer.heads * self.dense.head_dim)]
        return sum(((1 - self.sparsity) * width) ** power for width in widths)
