"""The first steps of any command that works on a model under a launcher."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dsprune.config import Settings, duration
from dsprune.in_memory import InMemory
from dsprune.isolation import process_left_as_found
from dsprune.manifest import read_manifest
from dsprune.models.folder import open_architecture
from dsprune.models.hub import pinned
from dsprune.parallel.hardware import reuse_freed_memory
from dsprune.parallel.world import World, joined_world
from dsprune.preparation import Job, prepare
from dsprune.run_folder import RunFolder


@contextmanager
def opened(
    settings: Settings, dry_run: bool = False, in_memory: InMemory | None = None
) -> Iterator[tuple[Job, RunFolder, World]]:
    """Join the other ranks, hold the folder, and check and prepare the inputs."""
    run = RunFolder(Path(settings.out))
    with (
        process_left_as_found(),
        joined_world(settings.tp, duration(settings.runtime.timeout)) as world,
        world.noticing_losses(),
        ExitStack() as stack,
    ):
        world.on_main(lambda: stack.enter_context(run.claimed()))
        if in_memory:
            world.on_main(lambda: stack.enter_context(in_memory.written()), slow=True)
        revisions = world.on_main(lambda: _revisions(settings, run), slow=True)
        stack.enter_context(pinned(revisions))
        job = prepare(settings, run, world, dry_run, revisions)
        reuse_freed_memory(world.device, not job.settings.runtime.frugal)
        yield job, run, world


def begin(job: Job, run: RunFolder, world: World) -> None:
    world.on_main(lambda: run.begin(job.settings, job.models, job.text.fingerprint, job.revisions), slow=True)


def _revisions(settings: Settings, run: RunFolder) -> dict[str, str]:
    """Those that the run or its parent began with. The first rank asks the Hub for any other, so that all agree."""
    revisions = run.revisions()
    if settings.fork and not run.begun_with():
        revisions = read_manifest(run.parent if run.parent.is_dir() else Path(settings.fork))["run"].get(
            "revisions", {}
        )
    with pinned(revisions):
        for name in filter(None, (settings.model, settings.teacher)):
            open_architecture(name)
    return revisions
