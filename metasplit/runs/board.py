"""A run's TensorBoard events."""

import io
import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard.summary import hparams, image, scalar

from metasplit.data.images import picture_grid

# One schema for all methods: TensorBoard takes its columns from whichever run it reads first.
TEXT_COLUMNS = (
    *("method.name", "data.name", "model.name", "encoder.name", "inner.optimizer", "outer.optimizer", "outer.schedule"),
    *("cg.curvature", "eval.batch_norm", "precision"),
)
NUMBER_COLUMNS = (
    *("way", "shot", "train_way", "train_shot", "n1", "n2", "lam", "seed", "steps", "meta_batch", "train_tasks"),
    *("inner.steps", "inner.lr", "inner.batch", "outer.lr", "outer.clip", "cg.steps", "cg.damping"),
    *("eval.inner_steps", "model.filters"),
)
METRICS = ("val/accuracy", "val/loss", "test/accuracy", "test/loss", "test_transductive/accuracy")
TRAINING_FIGURES = ("loss", "accuracy", "inner_loss", "gradient_norm", "outer_rate", "tasks_per_second")

logger = logging.getLogger(__name__)


class Board:
    """It writes as it goes. TensorBoard's own writer has a thread, which a full disk ends with a traceback."""

    def __init__(self, folder: Path | None, resumed_from: int = -1) -> None:
        """Without a folder it writes nothing, as for every process but rank 0."""
        self._path = folder and folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._unwritten, self._has_warned = bytearray(), False
        self._add(0, file_version="brain.Event:2")
        # A killed run logged past its checkpoint; the start hides those points, which are about to be logged again.
        self._add(resumed_from + 1, session_log=SessionLog(status=SessionLog.START))

    def describe(self, described: Mapping[str, Any], episode: Tensor | None, way: int) -> None:
        """The hyper-parameters (0 or "-" where null or unused), and a task's pictures, a class in each column."""
        if self._path is None:
            return
        values: dict[str, Any] = {key: str(described.get(key, "-")) for key in TEXT_COLUMNS}
        values |= {key: float(described.get(key) or 0) for key in NUMBER_COLUMNS}
        for summary in hparams(values, dict.fromkeys(METRICS, 0)):
            self._add(0, summary=summary)
        if episode is not None:
            picture = picture_grid(episode.cpu().numpy(), way)
            self._add(0, summary=image("episode", picture, dataformats="HWC"))

    def training(self, figures: Mapping[str, float], step: int) -> None:
        groups = {name: "train" if name in TRAINING_FIGURES else "diagnostics" for name in figures}
        self._scalars({f"{groups[name]}/{name}": value for name, value in figures.items()}, step)

    def pretraining(self, figures: Mapping[str, float], step: int) -> None:
        self._scalars({f"pretrain/{name}": value for name, value in figures.items()}, step)

    def scores(self, split: str, summary: Mapping[str, Any], step: int) -> None:
        self._scalars({f"{split}/{name}": summary[name] for name in ("accuracy", "loss")}, step)

    def flush(self) -> None:
        """What does not fit waits for the next time. Curves are no reason to stop a run."""
        try:
            while self._path and self._unwritten:
                with self._path.open("ab", buffering=0) as file:
                    del self._unwritten[: file.write(self._unwritten)]
        except OSError as error:
            if not self._has_warned:
                logger.warning("Cannot write %s: %s. TensorBoard will lack some points.", self._path, error.strerror)
            self._has_warned = True

    def close(self) -> None:
        self.flush()

    def _scalars(self, values: Mapping[str, float | None], step: int) -> None:
        for tag, value in values.items():
            if value is not None:
                self._add(step, summary=scalar(tag, value))
        self.flush()

    def _add(self, step: int, **content: Any) -> None:
        if self._path:
            record = io.BytesIO()
            RecordWriter(record).write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
            self._unwritten += record.getvalue()
