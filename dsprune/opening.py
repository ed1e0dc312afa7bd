"""The first steps of any command that works on a model under a launcher."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dsprune.config import Settings, duration
from dsprune.isolation import process_left_as_found
from dsprune.parallel.hardware import reuse_freed_memory
from dsprune.parallel.world import World, joined_world
from dsprune.preparation import Job, prepare
from dsprune.run_folder import RunFolder


@contextmanager
def opened(settings: Settings, dry_run: bool = False) -> Iterator[tuple[Job, RunFolder, World]]:
    """Join the other ranks, hold the folder, and check and prepare the inputs."""
    run = RunFolder(Path(settings.out))
    with (
        process_left_as_found(),
        joined_world(settings.tp, duration(settings.runtime.timeout)) as world,
        world.noticing_losses(),
        ExitStack() as stack,
    ):
        world.on_main(lambda: stack.enter_context(run.claimed()))
        job = prepare(settings, run, world, dry_run)
        reuse_freed_memory(world.device, not job.settings.runtime.frugal)
        yield job, run, world


def begin(job: Job, run: RunFolder, world: World) -> None:
    dense_config = json.loads(job.goal.origin.config.to_json_string())
    world.on_main(lambda: run.begin(job.settings, job.text.fingerprint, dense_config))
