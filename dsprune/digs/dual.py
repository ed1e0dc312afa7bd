"""L0-Dual, the baseline of Sheared LLaMA (Xia et al., 2024): the penalty λ₁(R − t) + λ₂(R − t)², with both λ ascending.

Its gradient is a multiple of g_p, so it is one more way to choose the multiplier of the same two streams.
"""

import math
from dataclasses import dataclass, field

from dsprune.digs.multiplier import Geometry, Solution

BETAS, EPS = (0.9, 0.99), 1e-8  # of the Adam that raises λ₁ and λ₂


@dataclass
class Dual:
    start: float
    target: float
    lr: float
    ramp: float  # the share of the pruning stage over which t rises
    cap: float | None = None  # on the size of each λ
    clip: float | None = None  # on the norm of the gates' gradient
    gap: float = 0.0  # R − t
    multipliers: list[float] = field(default_factory=lambda: [0.0, 0.0])
    means: list[float] = field(default_factory=lambda: [0.0, 0.0])
    squares: list[float] = field(default_factory=lambda: [0.0, 0.0])
    ascents: int = 0

    def steer(self, progress: float, sparsity: float) -> None:
        """Call it once a step, with the share of the pruning stage that has passed."""
        self.gap = sparsity - self.start - (self.target - self.start) * min(progress / self.ramp, 1)

    def solve(self, geometry: Geometry) -> Solution:
        linear, quadratic = self.multipliers
        limit = self.clip or math.inf
        # g_p is the gradient of −R. Beyond the target the multiplier turns negative, and opens gates again.
        solution = Solution(-(linear + 2 * quadratic * self.gap), limit, True, geometry)
        return solution._replace(scale=limit / solution.norm) if solution.norm > limit else solution

    def observe(self, solution: Solution) -> None:
        self.ascents += 1
        limit = self.cap or math.inf
        for at, gradient in enumerate((self.gap, self.gap**2)):
            self.means[at] += (1 - BETAS[0]) * (gradient - self.means[at])
            self.squares[at] += (1 - BETAS[1]) * (gradient**2 - self.squares[at])
            mean = self.means[at] / (1 - BETAS[0] ** self.ascents)
            size = math.sqrt(self.squares[at] / (1 - BETAS[1] ** self.ascents))
            self.multipliers[at] = min(max(self.multipliers[at] + self.lr * mean / (size + EPS), -limit), limit)
