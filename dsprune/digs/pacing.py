"""Choosing the gate gradient's norm so that sparsity arrives on time.

The norm is √(across² + push²). `across` is the part of g_d that λ cannot touch, and is mostly batch noise; it counts
only up to a multiple of its recent median, so a spike makes the step infeasible and pauses pruning. `push` is the step
along g_p, and grows with how far sparsity lags its schedule.

A closed gate gets no gradient and stays closed, so overshooting cannot be undone. The feedback therefore has no memory:
with no lag there is no pressure at all, and `push` is then g_d's own, negative, component.
"""

import math
import statistics
from dataclasses import dataclass, field

from dsprune.digs.multiplier import Aim, Geometry, Solution

SPIKE = 3.0
MEMORY_STEPS = 7
ARRIVAL = 0.8  # share of the pruning stage after which the target is held, and the gates settle
LOOKAHEAD_STEPS = 6  # Adam's momentum keeps the gates moving for about this long
MAX_LOG_PRESSURE = 6.0


@dataclass
class Pacer:
    start: float
    target: float
    steps: int
    recent_across: list[float] = field(default_factory=list)
    recent_along: list[float] = field(default_factory=list)
    pressure: float = 0.0  # λ‖g_p‖ over the typical size of g_d along g_p
    last_sparsity: float = 0.0
    speed: float = 0.0  # sparsity gained a step

    def scheduled(self, progress: float) -> float:
        return self.start + (self.target - self.start) * share_due(progress)

    def steer(self, progress: float, sparsity: float) -> None:
        """Call it once a step, with the share of the pruning stage that has passed."""
        self.speed += 0.5 * (sparsity - (self.last_sparsity or sparsity) - self.speed)
        self.last_sparsity = sparsity
        lag = self.scheduled(progress + LOOKAHEAD_STEPS / self.steps) - sparsity - LOOKAHEAD_STEPS * self.speed
        # Short runs take large strides, and would oscillate under a tight rein.
        slack = self.target * max(0.015, 3.5 / self.steps)
        self.pressure = math.expm1(min(max(lag / slack, 0), MAX_LOG_PRESSURE))

    def aim(self, geometry: Geometry) -> Aim:
        level = _typical(self.recent_across) or geometry.across
        if geometry.across > SPIKE * level:
            return Aim(SPIKE * level)
        # While every gate is wide open nothing resists, and under Adam any λ moves them at full speed.
        resistance = _typical(self.recent_along) or abs(geometry.along) or 1e-6 * geometry.prune_norm
        push = resistance * self.pressure + geometry.along
        return Aim(math.hypot(geometry.across, push), retreat=push < 0)

    def observe(self, solution: Solution) -> None:
        self.recent_across = [*self.recent_across, solution.geometry.across][-MEMORY_STEPS:]
        self.recent_along = [*self.recent_along, abs(solution.geometry.along)][-MEMORY_STEPS:]


def share_due(progress: float) -> float:
    """Slow at first, while the gates learn their order, and slow at the end, where units cost most."""
    along = min(progress / ARRIVAL, 1)
    return along**2 * (3 - 2 * along)


def _typical(values: list[float]) -> float:
    return statistics.median_high(values) if values else 0.0
