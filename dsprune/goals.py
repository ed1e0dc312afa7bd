"""From the settings that say how small and what shape, to a goal that the model can be cut to, or the nearest."""

import math
from dataclasses import replace

from dsprune import serving
from dsprune.config import Settings, TargetSettings, flag, parse_settings
from dsprune.console import short
from dsprune.errors import UserError
from dsprune.models.architecture import Architecture, LayerShape
from dsprune.models.families import StockHeads
from dsprune.models.folder import open_architecture
from dsprune.units.goal import Goal
from dsprune.units.layout import prunable
from dsprune.units.selector import TOLERANCE, select

_HEAD_RULES = {StockHeads.DIVIDE: "divides the hidden size", StockHeads.FILL: "times the head size is the hidden size"}


def settle_goal(settings: Settings, origin: Architecture) -> tuple[Settings, Goal]:
    """Also fills in the settings that follow from the goal."""
    vision = settings.images.prune_tower
    if vision and not origin.vision_ffn:
        raise UserError(f"images.prune_tower is set, but {settings.model} has no image encoder that can be pruned.")
    settings = serving.with_shape(settings, origin)
    layers, hidden = settings.layers or len(origin.layers), settings.hidden_size or origin.hidden_size
    goal = Goal(origin, 0, 1, layers, hidden, settings.shape == "uniform", vision=vision)
    if settings.target_config:
        settings = _with_target_sizes(settings, settings.target_config)
        goal = _with_target(goal, settings.target)
    elif any(dict(settings.target).values()):
        raise UserError("The target.* settings record what --target-config says, and mean nothing without it.")
    _check_frame(goal, settings)
    goal = serving.constrained(goal, settings)
    align = settings.align or math.lcm(_alignment(goal), serving.ffn_step(origin, settings))
    goal = replace(goal, sparsity=_sparsity(goal, settings), align=align)
    for sparsity in goal.sparsity, *settings.milestones:
        _check_reachable(goal, sparsity, settings)
    if settings.sparsity and abs(settings.sparsity - goal.sparsity) > 1e-6:  # a run's config.yaml has both
        other = flag("params" if settings.params else "target_config")
        raise UserError(f"--sparsity {settings.sparsity:g} and {other} are two goals. Give one.")
    serving.check(goal, settings)
    return settings.with_defaults({"sparsity": goal.sparsity, "align": goal.align}), goal


def check_alignment(settings: Settings, origin: Architecture) -> None:
    if settings.align and settings.align >= (widest := max(layer.ffn for layer in origin.layers)) > 1:
        raise UserError(
            f"align={settings.align} leaves no way to narrow an FFN of {widest}, so the cut would fall on attention "
            f"alone. Give at most {widest // 2}."
        )


def _with_target_sizes(settings: Settings, name: str) -> Settings:
    if settings.target.source == name and all(dict(settings.target).values()):
        return settings
    target = open_architecture(name)
    if target.is_per_layer:
        raise UserError(f"--target-config {name} has layers of different sizes. It must be a stock config.")
    sizes = {"source": name, "layers": len(target.layers), "hidden_size": target.hidden_size}
    return parse_settings(
        settings.given() | {"target": sizes | {"head_size": target.head_dim} | vars(target.layers[0])}
    )


def _with_target(goal: Goal, target: TargetSettings) -> Goal:
    origin, name, wanted = goal.origin, target.source, LayerShape(target.kv_heads, target.heads, target.ffn)
    asked = replace(goal, layers=target.layers, hidden_size=target.hidden_size, exact=wanted)
    near = replace(goal, layers=min(asked.layers, goal.layers), hidden_size=_nearest_width(goal, asked.hidden_size))
    attention = min(
        near.attention_shapes(origin) or [(0, 0)],
        key=lambda each: (
            abs(each[1] * origin.head_dim - wanted.heads * target.head_size),
            abs(each[0] - wanted.kv_heads),
        ),
    )
    near = replace(near, exact=LayerShape(*attention, min(wanted.ffn, *(layer.ffn for layer in origin.layers))))
    if near != asked or target.head_size != origin.head_dim:
        raise UserError(
            f"--target-config {name} has {_in_words(asked, target.head_size)}, which cannot be cut from this model: "
            f"units are only removed, and heads keep their size. The nearest is {_in_words(near, origin.head_dim)}."
        )
    return asked


def _in_words(goal: Goal, head_dim: int) -> str:
    assert goal.exact
    return (
        f"{goal.layers} layers, a hidden size of {goal.hidden_size}, {goal.exact.heads} heads of {head_dim} in "
        f"{goal.exact.kv_heads} KV groups and FFNs of {goal.exact.ffn}"
    )


def _nearest_width(goal: Goal, wanted: int) -> int:
    origin = goal.origin
    widths = [origin.hidden_size, *range(origin.width_step, origin.hidden_size, origin.width_step)]
    widths.sort(key=lambda width: abs(width - wanted))
    if not goal.uniform:
        return widths[0]
    return next((width for width in widths if replace(goal, hidden_size=width).attention_shapes(origin)), widths[0])


def _check_frame(goal: Goal, settings: Settings) -> None:
    origin, name = goal.origin, settings.model
    if goal.layers > len(origin.layers):
        raise UserError(f"--layers {goal.layers} is more than {name} has. The nearest is {len(origin.layers)}.")
    if goal.layers < len(origin.layers) and getattr(origin.text, "scale_attn_by_inverse_layer_idx", False):
        raise UserError(f"{name} scales its attention by each layer's number, so it must keep all its layers.")
    if goal.hidden_size != (nearest := _nearest_width(goal, goal.hidden_size)):
        cause = "more than it has" if goal.hidden_size > origin.hidden_size else _head_rule(origin)
        raise UserError(f"{name} cannot have --hidden-size {goal.hidden_size}: {cause}. The nearest is {nearest}.")
    if goal.uniform and not (goal.attention_shapes(origin) and all(layer.ffn for layer in origin.layers)):
        raise UserError(
            f"The layers of {name} have no shape in common that a stock config can describe. The nearest is "
            "--shape per-layer."
        )


def _head_rule(origin: Architecture) -> str:
    rule = _HEAD_RULES.get(origin.family.stock_heads)
    return f"in a {origin.config.model_type} config, the number of heads {rule}"


def _sparsity(goal: Goal, settings: Settings) -> float:
    origin, frame = goal.origin, goal.frame
    if settings.params:
        cut = (frame.parameters - settings.params) / prunable(origin, goal.vision)
        return round(goal.sparsity_of(frame) + cut, 9)
    if settings.sparsity and not goal.exact:
        return settings.sparsity
    if not goal.uniform and goal.layers < len(origin.layers) and len(set(origin.layers)) > 1:
        raise UserError(f"The layers of {settings.model} differ in size, so --layers needs --sparsity or --params too.")
    if goal.uniform:
        ffn = min(layer.ffn for layer in origin.layers)
        shapes = [goal.exact or LayerShape(*each, ffn) for each in goal.attention_shapes(origin)]
        frame = origin.with_layers([max(shapes, key=origin.matrix_parameters)] * goal.layers, goal.hidden_size)
    return round(goal.sparsity_of(frame), 9)


def _alignment(goal: Goal) -> int:
    """About a fiftieth of the widest FFN. Finer where all layers move together, so that any size can be met."""
    origin = goal.origin
    align = min(max(2 ** (max(layer.ffn for layer in origin.layers) // 48).bit_length() // 2, 1), 128)
    channel = origin.matrix_parameters(LayerShape(0, 0, goal.layers)) * goal.hidden_size / origin.hidden_size
    while goal.uniform and align > 1 and align * channel > 1.8 * TOLERANCE * prunable(origin, goal.vision):
        align //= 2
    return align


def _check_reachable(goal: Goal, sparsity: float, settings: Settings) -> None:
    origin, is_goal = goal.origin, sparsity == goal.sparsity
    if sparsity > goal.sparsity:
        raise UserError(f"The milestones must all be below the sparsity, {goal.sparsity:g}.")
    if sparsity <= 0:
        raise UserError(f"Nothing would be removed: {settings.model} has {short(origin.parameters)} parameters.")
    units, inward = goal.units(origin), math.copysign(TOLERANCE, 0.5 - sparsity)
    for nudge in 0, *(2**power for power in range(7)):  # away from removing nothing, or everything
        tried = min(sparsity, 1) + nudge * inward
        mask = select(units, units.cost + 1, replace(goal, sparsity=tried) if is_goal else goal, tried)
        if 0 < (reached := units.sparsity(mask).item()) < 1:
            break
    if not nudge and abs(reached - sparsity) <= TOLERANCE:
        return
    asked, nearest = f"A sparsity of {sparsity:g}", f"{reached:.4g}"
    if settings.params and is_goal:
        asked, nearest = f"--params {short(settings.params)}", str(round(replace(goal, sparsity=reached).parameters))
    served = f", in shapes for {' and '.join(settings.runtimes)}" * bool(settings.runtimes)
    raise UserError(
        f"{asked} cannot be reached with {goal.layers} {'uniform ' * goal.uniform}layers, a hidden size of "
        f"{goal.hidden_size}, whole heads and FFN widths in multiples of {goal.align}{served}: the nearest is "
        f"{nearest}. Ask for another, or change --layers, --hidden-size or the multiple (--set align=N)."
    )
