import math


def published_multiplier(previous, task, prune, norm):
    """The update of λ as the paper writes it."""
    total = task + previous * prune
    dot, prune_squared = float(total @ prune), float(prune @ prune)
    discriminant = dot**2 - prune_squared * float(total @ total) + prune_squared * norm**2
    return max(previous + (-dot + math.sqrt(max(discriminant, 0))) / prune_squared, 0)
