"""Every setting, in one typed schema. Nothing heavy is imported here, so that a mistake is reported at once."""

import difflib
import re
import textwrap
from collections.abc import Iterator, Mapping
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from dsprune.errors import UserError

_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
MOST_COUNTED = 10**15
MOST_RANKS_A_LAYER = 256
_SECONDS = {"s": 1, "m": 60, "h": 3600}


def parse_count(value: Any) -> Any:
    """250k is 250,000."""
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d[\d_]*(?:\.\d+)?(?:e\d\d?)?)([kmbgt]?)", value.strip().lower())):
        raise ValueError("write a number such as 250000, 250k, 1.5M or 100B")
    return Decimal(match[1]) * _SCALES[match[2]]


def _parse_interval(value: Any) -> str:
    if not re.fullmatch(r"[1-9]\d{0,8}[smh]?", str(value)):
        raise ValueError("write a number of steps, or a time such as 90s, 30m or 2h")
    return str(value)


def _parse_duration(value: Any) -> str:
    if not re.fullmatch(r"[1-9]\d{0,5}[smh]", str(value)):
        raise ValueError("write a time such as 90s, 30m or 2h")
    return str(value)


def duration(text: str) -> timedelta:
    return timedelta(seconds=int(text[:-1]) * _SECONDS[text[-1]])


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def split_at_commas(value: Any) -> Any:
    return sorted({word.strip() for each in _listed(value) for word in str(each).split(",")} - {""})


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


Count = Annotated[int, Field(gt=0, le=MOST_COUNTED), BeforeValidator(parse_count)]
Budget = Annotated[int, Field(ge=0, le=MOST_COUNTED), BeforeValidator(parse_count)]
Steps = Annotated[int, Field(ge=0, le=MOST_COUNTED)]
# Limits on what is listed or held whole, so that a slip of a suffix is refused before it fills the memory.
HeldTokens = Annotated[Count, Field(le=2**26)]
WrittenTokens = Annotated[Count, Field(le=10**9)]
SplitRanks = Annotated[Count, Field(le=MOST_RANKS_A_LAYER)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, lt=1)]
Location = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
DTypeName = Literal["float32", "bfloat16"]
Runtime = Literal["vllm", "gguf"]
ExportFormat = Literal["hf", "gguf", "megatron"]
Padding = Literal["stock", "vllm"]
StoredType = Literal["float32", "bfloat16", "float16"]


def _by_rule(description: str) -> Any:
    """A setting that `recipe.py` fills in when the user does not."""
    return Field(None, description=description, json_schema_extra={"by_rule": True})


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class TrainSettings(Section):
    lr: Positive = _by_rule("Peak learning rate of the weights.")
    warmup_steps: Steps = _by_rule("Steps over which the learning rate rises to its peak.")
    lr_decay: Literal["linear", "cosine", "none"] = Field("linear", description="How it falls during recovery.")
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Share] = _by_rule("AdamW's β₁ and β₂.")
    eps: Positive = Field(1e-8, description="AdamW's ε.")
    weight_decay: NonNegative = Field(0.0, description="AdamW's decay, on matrices only.")
    clip: NonNegative = Field(1.0, description="Largest norm of the weights' gradient; 0 turns clipping off.")
    freeze_embeddings: bool = _by_rule("Leave the embeddings and the output head as they are.")
    dense_steps: Steps = _by_rule("Steps of distillation before pruning starts.")
    validation_tokens: HeldTokens = _by_rule("Most held-out tokens that are scored.")
    cross_entropy: Annotated[float, Field(ge=0, le=1)] = Field(
        0.0, description="Share of the loss that is cross-entropy on the text. The rest is KL from the teacher."
    )
    teacher_cache: Location | None = Field(
        None, description="A folder for the teacher's likeliest tokens. Runs that find them there skip the teacher."
    )
    top_k: Count = _by_rule("How many of those are kept for each position.")
    fp8_teacher: bool = Field(False, description="Multiply in FP8 in the teacher's blocks. Faster on Hopper and later.")
    own_text_tokens: WrittenTokens = _by_rule("Tokens that the model writes, besides those held out.")
    max_epochs: Positive = Field(20.0, description="A budget that would repeat the data more often is refused.")


class SftSettings(Section):
    tokens: Budget = Field(0, description="The last of `--tokens`, spent on supervised fine-tuning.")
    lr: Positive = _by_rule("Its peak learning rate.")


class ImageSettings(Section):
    max_pixels: Count | None = Field(None, description="Larger images are scaled down. Unset: 512 × 512.")
    most_bad: Annotated[float, Field(ge=0, le=1)] = Field(
        0.01, description="Largest share of the images that is skipped for not decoding."
    )
    prune_tower: bool = Field(False, description="The image encoder's FFN channels share the budget.")
    text_only: bool = Field(False, description="Prune a vision-language model on data with no images.")


class ExportSettings(Section):
    inexact: bool = Field(False, description="With `--for`, accept an export whose answers may differ.")


class TargetSettings(Section):
    source: Location = _by_rule("The `--target-config` from which the run read these sizes. It is not read again.")
    layers: Count = _by_rule("Its layers.")
    hidden_size: Count = _by_rule("Its hidden size.")
    head_size: Count = _by_rule("The size of its heads.")
    kv_heads: Count = _by_rule("Its KV groups.")
    heads: Count = _by_rule("Its query heads.")
    ffn: Count = _by_rule("Its FFN width.")


class DigsSettings(Section):
    c_g: Positive | None = Field(None, description="A fixed gate gradient norm, as published. Unset: paced.")
    prune_share: Share = _by_rule("Share of the tokens by which the cut is made.")
    gate_lr: Positive = _by_rule("Learning rate of the gates' logits.")
    noise: Annotated[float, Field(gt=0, le=1)] = _by_rule("Scale of the gates' noise; 1 is the published one.")
    shrink: bool = _by_rule("Slice closed units out of the student on the way, where that saves time. Unset: yes.")
    initial_logit: float = _by_rule("Where the logits start.")


class L0Settings(Section):
    lr: Positive = _by_rule("Learning rate of the multipliers λ₁ and λ₂.")
    ramp: Annotated[float, Field(gt=0, le=1)] = _by_rule("Share of the pruning stage over which the target rises.")
    clip: Positive | None = Field(None, description="Largest norm of the gates' gradient. Unset: not clipped.")
    cap: Positive | None = Field(None, description="Largest size of each multiplier. Unset: no limit.")


class CoCurveSettings(Section):
    protocol: Literal["rounds", "published"] = _by_rule("`rounds`, or `published` for the paper's.")
    step: Annotated[float, Field(ge=0.01, le=1)] = _by_rule("Sparsity gained between two measurements.")
    curvature_tokens: HeldTokens = _by_rule("Tokens for each measurement, and for each refit but the last.")
    refit_tokens: Count = _by_rule("Tokens for the last refit, and for those of milestones.")
    batch_tokens: HeldTokens = _by_rule("Tokens that are run at once, over all ranks, and in a step of the refit.")
    refit_lr: NonNegative = _by_rule(
        "The refit's step size, relative to the weights; 0 refits output projections only."
    )
    edges: bool = _by_rule("Count what units do to each other's cost. Unset: yes. Without, only the diagonal counts.")
    cut_share: Share = _by_rule("With `cocurve+digs`, the share of the sparsity that is cut before the gates start.")


class PublishedSettings(Section):
    route: Literal["ablation", "backward"] = _by_rule("How the Fisher matrix is measured.")
    repair: Literal["none", "obs", "refine"] = _by_rule("`obs` refits; `refine` also chooses FFN channels afresh.")
    interaction: Annotated[float, Field(ge=0, le=1)] | None = Field(None, description="A fixed γ. Unset: chosen.")
    selection_tokens: HeldTokens = _by_rule("Tokens on which γ is chosen.")
    ffn_groups: Count = _by_rule("Units in each FFN.")
    protected_layers: Steps = _by_rule("Layers at each end that stay whole.")
    layer_cap: Annotated[float, Field(ge=1)] = _by_rule("Most that a layer loses, as a multiple of the sparsity.")


class RuntimeSettings(Section):
    compile: Literal["auto", "always", "never"] = Field("auto", description="`auto` compiles what repays the wait.")
    recompute: bool | Literal["as-needed"] = _by_rule("Activation checkpointing: of all blocks, none, or `as-needed`.")
    frugal: bool = _by_rule("Gather weights again for the backward pass, and on a CPU give freed memory back.")
    sequence_parallel: bool = Field(False, description="With `--tp`, split the residual stream by tokens too.")
    timeout: Annotated[str, BeforeValidator(_parse_duration)] = Field(
        "30m", description="How long a rank waits for another before it ends the job."
    )
    validate_every: Count = _by_rule("Steps between validations.")
    report: bool = Field(True, description="At the end, time both models, sample from them, and write report.html.")
    keep_checkpoints: Count = Field(2, description="Periodic checkpoints kept. Those that end a stage always are.")


class Settings(Section):
    model: Location = Field(description="A model or PEFT adapter: a folder, or a name on the Hugging Face Hub.")
    out: Location = Field(description="The run's folder, new or empty. The pruned model will be in its `model/`.")
    sparsity: Share = _by_rule("Share of the attention and feed-forward weights to remove, such as 0.3.")
    params: Count | None = Field(None, description="Or the size of the whole result in parameters, such as 100M.")
    target_config: Location | None = Field(None, description="Or a model or config.json whose sizes to take.")
    shape: Literal["per-layer", "uniform"] = _by_rule(
        "`per-layer`, the default, keeps the most quality and loads with `trust_remote_code=True`. "
        "`uniform` makes all layers alike, and loads like the original."
    )
    layers: Count | None = Field(None, description="Layers to keep. Unset: all.")
    hidden_size: Count | None = Field(None, description="Hidden size to keep. Unset: all of it.")
    runtimes: Annotated[list[Runtime], BeforeValidator(split_at_commas)] = Field(
        [], description="`vllm`, `gguf` or `vllm,gguf`: keep to shapes that these serve and quantize well."
    )
    serving_tp: SplitRanks = Field(1, description="With `--for vllm`, the GPUs over which the result must split.")
    tokens: Budget = Field(0, description="Tokens to train on, such as 250k or 100B. More give a better model.")
    method: Literal["cocurve", "digs", "cocurve+digs", "l0-dual"] = _by_rule(
        "`auto` chooses by the budget. `cocurve` measures what to remove, `digs` learns it while training, "
        "`cocurve+digs` does both, and `l0-dual` is a baseline for comparisons."
    )
    data: Annotated[list[Location], BeforeValidator(_listed)] = Field(
        [],
        description="Texts or conversations like those that the model will see: files, folders, patterns, URLs or "
        "Hugging Face data sets. Without any, the model writes its own.",
    )
    data_weights: Annotated[list[Positive], BeforeValidator(_listed)] | None = Field(
        None, description="A relative share for each entry of `--data`. Unset: mixed by size."
    )
    own_text: Annotated[float, Field(ge=0, le=1)] = _by_rule("Share of the data that the model writes itself.")
    field: str | None = Field(None, description="The field with the text, or two of them: `QUESTION,ANSWER`.")
    teacher: Location | None = Field(None, description="Learn from this model, which has the same tokenizer.")
    curvature: Location | None = Field(None, description="An earlier run whose measurements are reused.")
    fork: Location | None = Field(None, description="A checkpoint to go on from, with more tokens or other data.")
    milestones: Annotated[list[Share], BeforeValidator(_listed)] = Field(
        [], description="Lower sparsities at which a model is saved on the way."
    )
    seq_len: Annotated[Count, Field(ge=2)] = _by_rule("Tokens in a sequence.")
    batch_tokens: HeldTokens = _by_rule("Tokens in a training step, over all GPUs.")
    micro_batch: Count = _by_rule("Sequences that a GPU runs at once.")
    tp: SplitRanks = Field(1, description="GPUs over which each layer is split (tensor parallelism).")
    dtype: DTypeName = _by_rule("`bfloat16` or `float32`, for computing. The result keeps its original types.")
    seed: Annotated[int, Field(ge=0, lt=2**32)] = Field(0, description="Seeds all that is random.")
    checkpoint_every: Annotated[str, BeforeValidator(_parse_interval)] = Field(
        "15m", description="How often training is saved: steps, or a time such as 30m."
    )
    ds_config: Location | None = Field(None, description="Your own DeepSpeed JSON.")
    align: Count = _by_rule("FFN widths are multiples of this.")
    train: TrainSettings = Field(default_factory=lambda: TrainSettings.model_validate({}))
    target: TargetSettings = Field(default_factory=lambda: TargetSettings.model_validate({}))
    sft: SftSettings = Field(default_factory=lambda: SftSettings.model_validate({}))
    images: ImageSettings = Field(default_factory=lambda: ImageSettings.model_validate({}))
    export: ExportSettings = Field(default_factory=lambda: ExportSettings.model_validate({}))
    digs: DigsSettings = Field(default_factory=lambda: DigsSettings.model_validate({}))
    l0: L0Settings = Field(default_factory=lambda: L0Settings.model_validate({}))
    cocurve: CoCurveSettings = Field(default_factory=lambda: CoCurveSettings.model_validate({}))
    published: PublishedSettings = Field(default_factory=lambda: PublishedSettings.model_validate({}))
    runtime: RuntimeSettings = Field(default_factory=lambda: RuntimeSettings.model_validate({}))

    @model_validator(mode="after")
    def _has_one_goal(self) -> Self:
        if not (self.sparsity or self.params or self.target_config or self.layers or self.hidden_size):
            raise ValueError("goal is missing. Give --sparsity, --params, --target-config, --layers or --hidden-size")
        if self.target_config:
            others = {flag(key): getattr(self, key) for key in ("params", "layers", "hidden_size")}
            others |= {"--shape per-layer": self.shape == "per-layer", "images.prune_tower": self.images.prune_tower}
            if other := next(filter(others.get, others), None):
                raise ValueError(f"sizes in --target-config leave nothing for {other} to decide")
        return self

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.images.prune_tower and self.images.text_only:
            raise ValueError("setting images.prune_tower needs images, so it cannot go with images.text_only")
        if self.serving_tp > 1 and "vllm" not in self.runtimes:
            raise ValueError("setting --serving-tp needs --for vllm")
        if self.sft.tokens > self.tokens:
            raise ValueError(f"sft.tokens, {self.sft.tokens:,}, are part of --tokens, which is only {self.tokens:,}")
        if self.sparsity and any(milestone >= self.sparsity for milestone in self.milestones):
            raise ValueError(f"milestones must all be below the sparsity, {self.sparsity:g}")
        if self.data_weights is not None and len(self.data_weights) != len(self.data):
            raise ValueError(
                f"--data-weights are {len(self.data_weights)} numbers for {len(self.data)} entries of --data. "
                "Give one for each, and quote patterns"
            )
        return self

    @property
    def uses_cocurve(self) -> bool:
        return "cocurve" in self.method

    @property
    def uses_gates(self) -> bool:
        return self.method != "cocurve"

    @property
    def cocurve_stops(self) -> list[float]:
        """The sparsities at which CoCurve leaves a model that is used: milestones, and the last."""
        last = round(self.sparsity * self.cocurve.cut_share, 9) if self.uses_gates else self.sparsity
        return sorted({last, *(milestone for milestone in self.milestones if milestone < last)})

    @property
    def sparsity_before_training(self) -> float:
        return self.cocurve_stops[-1] if self.uses_cocurve else 0

    @property
    def distill_tokens(self) -> int:
        return self.tokens - self.sft.tokens

    @property
    def batch_rows(self) -> int:
        return self.batch_tokens // self.seq_len

    def flat(self) -> dict[str, Any]:
        """By dotted key, without those that are still to be filled in."""
        return dict(flatten(self.model_dump(mode="json", exclude_none=True)))

    def given(self) -> dict[str, Any]:
        """Only those that were set, as opposed to left at a default."""
        return dict(flatten(self.model_dump(mode="json", exclude_unset=True)))

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        return parse_settings({**defaults, **self.given()})

    def checkpoint_due(self, step: int, seconds_since_last: float) -> bool:
        if self.checkpoint_every[-1] in _SECONDS:
            return seconds_since_last >= duration(self.checkpoint_every).total_seconds()
        return step % int(self.checkpoint_every) == 0


def flag(key: str) -> str:
    """`from` and `for` cannot be the names of Python arguments."""
    return "--" + {"fork": "from", "runtimes": "for"}.get(key, key.replace("_", "-"))


def schema(section: type[BaseModel] = Settings, prefix: str = "") -> dict[str, Any]:
    """Every setting's pydantic field, by dotted key."""
    fields: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            fields |= schema(field.annotation, f"{prefix}{name}.")
        else:
            fields[prefix + name] = field
    return fields


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Check settings given by nested or dotted keys. None stands for the default, and "auto" for a rule's choice."""
    known = schema()
    tree: dict[str, Any] = {}
    for key, value in flatten(values):
        if key not in known:
            raise UserError(f"There is no setting named {key}.{_suggestion(key, known)}")
        if value is not None and not (value == "auto" and known[key].json_schema_extra):
            section, _, name = key.rpartition(".")
            (tree.setdefault(section, {}) if section else tree)[name] = value
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        raise UserError("\n".join(_explain(problem) for problem in error.errors())) from error


def _suggestion(key: str, known: Mapping[str, Any]) -> str:
    spellings = {name.rpartition(".")[2]: name for name in known} | {name: name for name in known}
    close = difflib.get_close_matches(key, spellings, n=1)
    return f" Did you mean {spellings[close[0]]}?" if close else ""


def _explain(problem: Any) -> str:
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    cause = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing" and key in Settings.model_fields:
        name = "MODEL" if key == "model" else flag(key)
        return f"{name} is required. {Settings.model_fields[key].description}"
    given = textwrap.shorten(str(problem["input"]), 200)
    cause = re.sub(r"\b\d{5,}$", lambda limit: f"{int(limit[0]):,}", cause)
    return f"{key} cannot be {given}: {cause[0].lower()}{cause[1:]}." if key else f"The {cause}."
