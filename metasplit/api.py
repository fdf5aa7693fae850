"""The Python interface. Settings are those of the command line, as keywords: nested, or dotted through `**{...}`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from metasplit.config.composition import compose
from metasplit.learn2learn import TasksetEpisodes
from metasplit.runs.folder import RunFolder
from metasplit.scoring.prediction import Prediction, classify
from metasplit.scoring.rescoring import rescore
from metasplit.training.trainer import run_training


@dataclass(frozen=True)
class Run:
    """A finished run."""

    path: Path

    @property
    def results(self) -> dict[str, Any]:
        """The content of `results.json`."""
        folder = RunFolder(self.path)
        return folder.read(folder.results)

    def __fspath__(self) -> str:
        return str(self.path)


def train(*, episodes: TasksetEpisodes | None = None, **settings: Any) -> Run:
    """Trains, resumes or finds the run with these settings. `episodes` replaces the data set's own."""
    composed = compose(settings)
    if episodes is not None:
        composed = replace(composed, data=episodes.data_settings())
    return Run(run_training(composed, episodes))


def load_run(path: str | Path) -> Run:
    folder = RunFolder(path)
    folder.load_best("run")
    return Run(folder.path)


def evaluate(
    run: Run | str | Path, *, split: str = "test", episodes: TasksetEpisodes | None = None, **settings: Any
) -> Any:
    """Scores the run's best weights again. The scores are under `split`, and their file under "path"."""
    return rescore(Path(run), split, settings, episodes)


def predict(run: Run | str | Path, support: str | Path, query: str | Path, **settings: Any) -> list[Prediction]:
    """Adapts on `support`, which has a folder of images for each class, and labels each image in `query`."""
    return classify(RunFolder(Path(run)), Path(support).expanduser(), Path(query).expanduser(), settings)
