"""Choosing the gate gradient's norm so that sparsity arrives on time.

The norm is √(across² + push²). `across` is the part of g_d that λ cannot touch, and is mostly batch noise; it counts
only up to a multiple of its running level, so a spike makes the step infeasible and pauses pruning. `push` is the step
along g_p, and grows with how far sparsity lags its schedule.

A closed gate gets no gradient and stays closed, so overshooting cannot be undone. The feedback therefore has no memory:
with no lag there is no pressure at all, and `push` is then g_d's own, negative, component.
"""

import math
from dataclasses import dataclass

from dsprune.digs.multiplier import Aim, Geometry, Solution

SPIKE = 3.0
SMOOTHING = 0.2
ARRIVAL = 0.8  # share of the pruning stage after which the target is held, and the gates settle
LOOKAHEAD_STEPS = 6  # Adam's momentum keeps the gates moving for about this long
MAX_LOG_PRESSURE = 6.0


@dataclass
class Pacer:
    start: float
    target: float
    steps: int
    level: float = 0.0  # of `across`
    resistance: float = 0.0  # running size of g_d along g_p
    pressure: float = 0.0  # λ‖g_p‖ over the resistance
    last_sparsity: float = 0.0
    speed: float = 0.0  # sparsity gained a step

    def scheduled(self, progress: float) -> float:
        """Slow at first, while the gates learn their order, and slow at the end, where units cost most."""
        along = min(progress / ARRIVAL, 1)
        return self.start + (self.target - self.start) * along**2 * (3 - 2 * along)

    def steer(self, progress: float, sparsity: float) -> None:
        """Call it once a step, with the share of the pruning stage that has passed."""
        self.speed += 0.5 * (sparsity - (self.last_sparsity or sparsity) - self.speed)
        self.last_sparsity = sparsity
        lag = self.scheduled(progress + LOOKAHEAD_STEPS / self.steps) - sparsity - LOOKAHEAD_STEPS * self.speed
        # Short runs take large strides, and would oscillate under a tight rein.
        slack = self.target * max(0.015, 3.5 / self.steps)
        self.pressure = math.expm1(min(max(lag / slack, 0), MAX_LOG_PRESSURE))

    def aim(self, geometry: Geometry) -> Aim:
        level = self.level or geometry.across
        if geometry.across > SPIKE * level:
            return Aim(SPIKE * level)
        push = (self.resistance or abs(geometry.along)) * self.pressure + geometry.along
        return Aim(math.hypot(geometry.across, push), retreat=push < 0)

    def observe(self, solution: Solution) -> None:
        self.level = _follow(self.level, solution.geometry.across)
        self.resistance = _follow(self.resistance, abs(solution.geometry.along))


def _follow(level: float, value: float) -> float:
    return level + SMOOTHING * (min(value, SPIKE * level) - level) if level else value
