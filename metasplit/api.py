"""The Python interface. Settings are those of the command line, as keywords: nested, or dotted through `**{...}`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from metasplit.config.composition import compose
from metasplit.config.settings import EvalSettings
from metasplit.learn2learn import TasksetEpisodes
from metasplit.paths import user_path
from metasplit.runs.folder import RunFolder
from metasplit.scoring.adaptation import adapted_module
from metasplit.scoring.prediction import Prediction, classify
from metasplit.scoring.rescoring import rescore
from metasplit.training.extension import extended_settings
from metasplit.training.trainer import run_training

if TYPE_CHECKING:
    from metasplit.analysis.report import Report


@dataclass(frozen=True)
class Run:
    path: Path

    @property
    def results(self) -> dict[str, Any]:
        """The content of `results.json`."""
        folder = RunFolder(self.path)
        folder.require_finished("run")
        return folder.read(folder.results)

    def adapt(self, images: Tensor, labels: Tensor | Sequence[int] | Sequence[str], **settings: Any) -> nn.Module:
        """An inductive classifier for these classes. Images are floats from 0 to 1, as (N, C, H, W).

        Labels are the numbers from 0, or names. Output k of the module stands for its `classes[k]`.
        """
        return adapted_module(RunFolder(self.path), images, labels, settings)

    def __fspath__(self) -> str:
        return str(self.path)


def train(*, episodes: TasksetEpisodes | None = None, **settings: Any) -> Run:
    """Trains, resumes or finds the run with these settings. `episodes` replaces the data set's own."""
    if episodes is not None and settings.get("extend") is None:
        # Tasksets fix their own way, and the starter set's short test is not meant for them.
        settings = {"recipe": "short", "eval.episodes": EvalSettings().episodes} | settings
    composed = compose(settings) if settings.get("extend") is None else extended_settings(settings)
    if episodes is not None:
        composed = replace(composed, data=episodes.data_settings(), most_epochs=None)
    return Run(run_training(composed, episodes))


def load_run(path: str | Path, *, unfinished: bool = False) -> Run:
    """An `unfinished` run, where that is allowed, has its best weights so far but no results."""
    folder = RunFolder(user_path("run", path))
    folder.load_best("run", unfinished)
    return Run(folder.path)


def evaluate(
    run: Run | str | Path,
    *,
    split: str = "test",
    episodes: TasksetEpisodes | None = None,
    output: str | Path | None = None,
    **settings: Any,
) -> Any:
    """Scores the run's best weights again. The dict has the scores under `split`, and their file under "path".

    A folder of runs, or a list for `way` or `shot`, gives a list of such dicts.
    """
    return rescore(user_path("run", run), split, settings, episodes, user_path("output", output) if output else None)


def predict(run: Run | str | Path, support: str | Path, query: str | Path, **settings: Any) -> list[Prediction]:
    """Adapts on `support`, which has a folder of images for each class, and labels each image in `query`."""
    return classify(
        RunFolder(user_path("run", run)), user_path("support", support), user_path("query", query), settings
    )


def report(
    runs: Run | str | Path = "runs", *, by: str | Sequence[str] = (), output: str | Path | None = None
) -> "Report":
    """The tables of the runs under a folder, which print and show in a notebook. Only `output` writes files."""
    from metasplit.analysis.report import make_report  # Matplotlib is slow to import

    made = make_report(user_path("runs", runs), by.split(",") if isinstance(by, str) else by)
    if output is not None:
        made.write(user_path("output", output))
    return made
