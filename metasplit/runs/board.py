"""A run's TensorBoard events."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from metasplit.data.episodes import Batch
from metasplit.data.images import picture_grid

# One schema for all methods: TensorBoard takes its columns from whichever run it reads first.
TEXT_COLUMNS = (
    *("method.name", "data.name", "model.name", "inner.optimizer", "outer.optimizer", "outer.schedule"),
    *("cg.curvature", "eval.batch_norm", "precision"),
)
NUMBER_COLUMNS = (
    *("way", "shot", "train_way", "train_shot", "n1", "n2", "lam", "seed", "steps", "meta_batch", "train_tasks"),
    *("inner.steps", "inner.lr", "inner.batch", "outer.lr", "outer.clip", "cg.steps", "cg.damping"),
    *("eval.inner_steps", "model.filters"),
)
METRICS = ("val/accuracy", "val/loss", "test/accuracy", "test/loss")
TRAINING_FIGURES = ("loss", "accuracy", "inner_loss", "gradient_norm", "outer_rate", "tasks_per_second")


class Board:
    def __init__(self, folder: Path | None, resumed_from: int = -1) -> None:
        """Without a folder it writes nothing, as for every process but rank 0."""
        # A killed run logged past its checkpoint; the purge hides those points, which are about to be logged again.
        self._writer = SummaryWriter(str(folder), purge_step=resumed_from + 1) if folder else None

    def describe(self, described: Mapping[str, Any], episode: Batch, way: int) -> None:
        """The hyper-parameters (0 or "-" where null or unused), and an episode with a class in each column."""
        if self._writer is None:
            return
        values: dict[str, Any] = {key: str(described.get(key, "-")) for key in TEXT_COLUMNS}
        values |= {key: float(described.get(key) or 0) for key in NUMBER_COLUMNS}
        for summary in hparams(values, dict.fromkeys(METRICS, 0)):
            self._writer._get_file_writer().add_summary(summary, 0)
        if episode.inputs.ndim == 5:
            self._writer.add_image("episode", picture_grid(episode.inputs[0].cpu().numpy(), way), 0, dataformats="HWC")

    def training(self, figures: Mapping[str, float], step: int) -> None:
        for name, value in figures.items():
            self._scalar(f"{'train' if name in TRAINING_FIGURES else 'diagnostics'}/{name}", value, step)

    def pretraining(self, figures: Mapping[str, float], step: int) -> None:
        for name, value in figures.items():
            self._scalar(f"pretrain/{name}", value, step)

    def scores(self, split: str, summary: Mapping[str, Any], step: int) -> None:
        for name in ("accuracy", "loss"):
            self._scalar(f"{split}/{name}", summary[name], step)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _scalar(self, tag: str, value: float | None, step: int) -> None:
        if self._writer and value is not None:
            self._writer.add_scalar(tag, value, step)
