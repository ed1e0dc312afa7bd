"""How many sequences a rank runs at once, and whether their activations must be recomputed."""

from dsprune.config import Settings
from dsprune.errors import UserError
from dsprune.models.architecture import Architecture
from dsprune.parallel.blocks import MATMUL_ATTENTION_MAX_LENGTH
from dsprune.parallel.ds_config import read_ds_config
from dsprune.parallel.hardware import memory_bytes
from dsprune.parallel.world import World

_ENOUGH_TOKENS = {"cpu": 2048, "cuda": 16384}  # matrix products gain nothing from more
_LOSS_BYTES = {"cpu": 2**30, "cuda": 2**33}


def fit_micro_batch(settings: Settings, student: Architecture, teacher: Architecture, world: World) -> dict[str, int]:
    """Defaults for `micro_batch` and `runtime.recompute`, from an estimate of memory."""
    width, length, device = (2 if settings.dtype == "bfloat16" else 4), settings.seq_len, world.device.type
    ds_config = read_ds_config(settings.ds_config)
    offloaded = device == "cuda" and ds_config.get("zero_optimization.offload_optimizer.device") == "cpu"
    trained = student.parameters - settings.train.freeze_embeddings * student.embedding_parameters
    sharded = ((student.parameters + teacher.parameters) * width + trained * (4 if offloaded else 16)) / world.size
    gathered = width * (min(student.parameters, 1e9) + student.embedding_parameters + teacher.embedding_parameters)
    memory = min(world.gather(memory_bytes(world.device, world.local_size)))
    if sharded > memory and "zero_optimization.offload_param.device" not in ds_config:
        raise UserError(
            f"Weights and optimizer state need {sharded / 2**30:.1f} GiB a rank, and a rank has {memory / 2**30:.1f}. "
            "Use more GPUs or machines, or on a GPU --ds-config ds_configs/zero3-offload.json."
        )
    free = 0.8 * memory - sharded - gathered - _LOSS_BYTES[device]
    scores = 2 * length if device == "cpu" and length <= MATMUL_ATTENTION_MAX_LENGTH else 0
    layers = [
        width * length * (10 * student.hidden_size + 5 * layer.ffn + layer.heads * (4 * student.head_dim + scores))
        for layer in student.layers
    ]
    rows = -(-settings.batch_tokens // (length * world.data.size))
    micro_batch = settings.micro_batch
    if not micro_batch and (accumulation := ds_config.get("gradient_accumulation_steps")):
        micro_batch = -(-rows // int(accumulation))
    recompute = settings.runtime.recompute
    if recompute is None:
        recompute = (micro_batch or 1) * sum(layers) > free
    row_bytes = 2 * max(layers) + width * length * student.hidden_size * len(layers) if recompute else sum(layers)
    most = max(1, min(int(free // row_bytes), _ENOUGH_TOKENS[device] // length))
    micro_batch = micro_batch or max(size for size in range(1, most + 1) if rows % size == 0)
    return {"micro_batch": micro_batch, "runtime.recompute": recompute}
