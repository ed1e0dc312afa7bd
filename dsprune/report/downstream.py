"""Handing loaded models to lm-eval, so that no code in their folders is run."""

from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from dsprune.errors import UserError, blaming


class Tasks:
    def __init__(self, names: Sequence[str], folder: str | Path | None, limit: int | None, shots: int | None) -> None:
        """Fetches their data, so that a wrong name or a missing file shows before any model is loaded."""
        try:
            from lm_eval.tasks import TaskManager
        except ImportError as error:
            raise UserError(
                "--tasks needs lm-eval: install the extra `eval`, or run pip install 'lm-eval[hf]'."
            ) from error
        if folder and not Path(folder).is_dir():
            raise UserError(f"--include-path {folder} is not a folder.")
        self._names, self._limit, self._shots = list(names), limit, shots
        self._manager = TaskManager(include_path=folder and str(folder))
        for name in sorted(set(names) - set(self._manager.all_tasks)):
            raise UserError(f"lm-eval has no task named {name}. `lm-eval ls tasks` lists them.")
        with blaming(f"lm-eval cannot load the data of --tasks {','.join(names)}"):
            self._manager.load(self._names)

    @blaming("lm-eval failed")
    def scores(self, model: Any, tokenizer: Any, batch_size: int) -> dict[str, dict[str, float]]:
        """By task and metric, standard errors included."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        length = model.config.get_text_config().max_position_embeddings
        results = simple_evaluate(
            HFLM(model, backend="causal", tokenizer=tokenizer, batch_size=batch_size, max_length=length),
            tasks=self._names,
            num_fewshot=self._shots,
            limit=self._limit,
            task_manager=self._manager,
            log_samples=False,
        )["results"]
        return {
            task: {
                key.removesuffix(",none"): float(value)
                for key, value in own.items()
                if "," in key and isinstance(value, Real)
            }
            for task, own in results.items()
        }
