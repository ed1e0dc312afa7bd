"""Sending the curves to the monitors that a DeepSpeed JSON names, as one run across all engines and resumes."""

import os
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from deepspeed.monitor.comet import CometMonitor
from deepspeed.monitor.csv_monitor import csvMonitor
from deepspeed.monitor.tensorboard import TensorBoardMonitor
from deepspeed.monitor.wandb import WandbMonitor
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from dsprune import files
from dsprune.config import Settings
from dsprune.console import say
from dsprune.data.background import Threads
from dsprune.errors import UserError, blaming
from dsprune.parallel.ds_config import monitor_configs

FORMAT_VERSION = 1
CLOSING_SECONDS = 60.0
Point = tuple[str, float, int]  # a curve's name, its value and the step


@dataclass(frozen=True)
class _Run:
    name: str
    key: str  # by which a service knows it
    is_resumed: bool
    step: int
    settings: Settings


class Forwarder:
    """Runs one monitor on a thread of its own, so that neither its failure nor a silent server holds up training."""

    def __init__(self, name: str, start: Callable[[], Any]) -> None:
        self._name, self._monitor, self._has_failed = name, None, False
        self._thread = Threads(1)
        self._thread.submit(self._attempt, lambda _: setattr(self, "_monitor", start()))

    def record(self, step: int, values: Mapping[str, float]) -> None:
        points = [(name, float(value), step) for name, value in values.items()]
        self._thread.submit(self._attempt, lambda monitor: monitor and monitor.write_events(points))

    def close(self) -> None:
        finished = self._thread.submit(self._attempt, lambda monitor: monitor and monitor.finish())
        self._thread.close([], CLOSING_SECONDS)
        if not finished.done():
            say(f"The {self._name} monitor has not finished in {CLOSING_SECONDS:.0f} seconds, and may lack some steps.")

    def _attempt(self, work: Callable[[Any], object]) -> None:
        try:
            with blaming(f"The {self._name} monitor failed"):
                work(self._monitor)
        except UserError as error:
            if not self._has_failed:
                say(f"{error}\nThe run goes on, and its own tensorboard folder has all the curves.")
            self._has_failed = True


@contextmanager
def forwarding(folder: Path, step: int, settings: Settings) -> Iterator[list[Forwarder]]:
    """For the first rank of the run in `folder`, which goes on from `step`."""
    forwarders = []
    if configs := monitor_configs(settings):
        if not (is_resumed := (path := folder / "monitors.json").exists()):
            with blaming(f"Cannot write {path}"):
                files.write_json(path, {"format_version": FORMAT_VERSION, "key": uuid.uuid4().hex})
        key = files.read_json(path, FORMAT_VERSION, "Remove it, and the monitors begin another run")["key"]
        is_trial = folder != Path(settings.out)  # of `budget`, whose curves must not mix
        name = "/".join(folder.resolve().parts[-1 - is_trial :])
        for kind, config in configs.items():
            if is_trial and hasattr(config, "job_name"):
                config.job_name += f"/{folder.name}"
            run = _Run(name, key, is_resumed, step, settings)
            forwarders.append(Forwarder(kind, partial(_MONITORS[kind], config, run)))
    try:
        yield forwarders
    finally:
        for forwarder in forwarders:
            forwarder.close()


class _TensorBoard(TensorBoardMonitor):
    def __init__(self, config: Any, run: _Run) -> None:
        super().__init__(config)
        if run.is_resumed:
            restart = Event(step=run.step + 1, session_log=SessionLog(status=SessionLog.START))
            self.summary_writer.file_writer.add_event(restart)

    def finish(self) -> None:
        self.summary_writer.close()


class _Csv(csvMonitor):
    """A resumed run repeats neither a header nor a step."""

    def __init__(self, config: Any, run: _Run) -> None:
        super().__init__(config)
        self._last_steps = {}
        for path in Path(self.log_dir).glob("*.csv") if run.is_resumed else ():
            with path.open("rb") as file:
                if (step := b"".join(deque(file, 1)).partition(b",")[0]).isdigit():
                    self._last_steps[path.stem] = int(step)
        self.filenames = list(self._last_steps)

    def write_events(self, points: list[Point]) -> None:
        super().write_events([each for each in points if each[2] > self._last_steps.get(each[0].replace("/", "_"), -1)])

    def finish(self) -> None:
        """It keeps no file open."""


class _Wandb(WandbMonitor):
    """DeepSpeed would begin another W&B run at each start, or take over one of the caller's."""

    def __init__(self, config: Any, run: _Run) -> None:
        import wandb

        self.enabled, self._owns_service = True, "WANDB_SERVICE" not in os.environ
        given = config.model_fields_set
        self._run = wandb.init(
            project=config.project if "project" in given else os.environ.get("WANDB_PROJECT", config.project),
            group=config.group,
            entity=config.team,
            id=os.environ.get("WANDB_RUN_ID", run.key),
            name=os.environ.get("WANDB_NAME", run.name),
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off"),
        )
        self._first_step = self._run.step  # W&B refuses those that it has

    def log(self, data: dict[str, float], step: int) -> None:
        if step >= self._first_step:
            self._run.log(data, step=step)

    def finish(self) -> None:
        import wandb

        self._run.finish()
        if self._owns_service:
            wandb.teardown()


class _Comet(CometMonitor):
    def __init__(self, config: Any, run: _Run) -> None:
        samples = config.samples_log_interval if "samples_log_interval" in config.model_fields_set else 1
        config.samples_log_interval = max(1, samples // run.settings.batch_rows)  # it is compared with our steps
        config.experiment_key = config.experiment_key or os.environ.get("COMET_EXPERIMENT_KEY", run.key)
        if run.is_resumed:
            config.mode = "get_or_create"
        super().__init__(config)

    def finish(self) -> None:
        self.experiment.end()


_MONITORS = {"tensorboard": _TensorBoard, "csv_monitor": _Csv, "wandb": _Wandb, "comet": _Comet}
