"""The Python interface. Settings are those of the command line, as keywords: nested, or dotted through `**{...}`."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from metasplit.config.composition import compose, sweep
from metasplit.config.defining_source import source_digest
from metasplit.config.settings import Settings
from metasplit.data.episodes import GivenEpisodes
from metasplit.data.sampled_episodes import Episodes, SampledEpisodes
from metasplit.errors import MetasplitError
from metasplit.paths import user_path
from metasplit.runs.folder import RunFolder
from metasplit.schema import flatten
from metasplit.scoring.adapted_module import adapted_module
from metasplit.scoring.classifier import Classifier, fit_classifier
from metasplit.scoring.examples import query_files
from metasplit.scoring.prediction import Prediction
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

        A run with an encoder takes RGB images of any size, and a run on arrays takes such arrays.
        Labels are the numbers from 0, or names. Output k of the module stands for its `classes[k]`.
        """
        return adapted_module(RunFolder(self.path), images, labels, settings)

    def __fspath__(self) -> str:
        return str(self.path)


def train(*, episodes: Episodes | GivenEpisodes | None = None, **settings: Any) -> Any:
    """Trains, resumes or finds the `Run` with these settings. `episodes` replaces the data set's own.

    An `experiment` gives a list of runs, unless the settings fix every key that it sweeps over.
    """
    source = _source_of(episodes)
    if settings.get("extend") is not None:
        return _train(extended_settings(settings), source)
    settings = source.defaults() | flatten(settings) if source else settings
    if (runs := sweep(settings)) is None:
        return _train(compose(settings), source)
    return [_train(one, source) for one in list(map(compose, runs))]


def load_run(path: str | Path, *, unfinished: bool = False) -> Run:
    """An `unfinished` run, where that is allowed, has its best weights so far but no results."""
    folder = RunFolder(user_path("run", path))
    folder.load_best("run", unfinished)
    return Run(folder.path)


def evaluate(
    run: Run | str | Path,
    *,
    split: str = "test",
    episodes: Episodes | GivenEpisodes | None = None,
    output: str | Path | None = None,
    **settings: Any,
) -> Any:
    """Scores the run's best weights again. The dict has the scores under `split`, and their file under "path".

    A folder of runs, or a list for `way` or `shot`, gives a list of such dicts.
    """
    file = user_path("output", output) if output else None
    return rescore(user_path("run", run), split, settings, _source_of(episodes), file)


def fit(support: str | Path, run: Run | str | Path | None = None, **settings: Any) -> Classifier:
    """`support` has a folder of images for each class. Without a run, they go through `encoder="dinov2"`."""
    folder = None if run is None else RunFolder(user_path("run", run))
    return fit_classifier(user_path("support", support), folder, settings)


def predict(
    run: Run | str | Path | None = None,
    support: str | Path | None = None,
    query: str | Path | None = None,
    **settings: Any,
) -> list[Prediction]:
    """Fits a classifier on `support`, as `fit` does, and labels each image in `query`."""
    if support is None or query is None:
        raise MetasplitError("Give support= and query=. Without a run, both need their keywords.")
    files = query_files(user_path("query", query))  # a wrong path should not wait for the fit
    return fit(support, run, **settings).predict_files(files)


def report(
    runs: Run | str | Path = "runs",
    *,
    reference: str | None = None,
    names: Mapping[str, str] | None = None,
    by: str | Sequence[str] = (),
    studies: bool | str | Sequence[str] = False,
    output: str | Path | None = None,
) -> "Report":
    """The tables of the runs under a folder, which print and show in a notebook. Only `output` writes files."""
    from metasplit.analysis.report import make_report  # Matplotlib is slow to import

    keys, folders = by.split(",") if isinstance(by, str) else by, [studies] if isinstance(studies, str) else studies
    made = make_report(user_path("runs", runs), keys, folders, reference, names)
    if output is not None:
        made.write(user_path("output", output))
    return made


def _train(settings: Settings, episodes: GivenEpisodes | None) -> Run:
    if episodes is not None:
        settings = replace(settings, data=episodes.data_settings(), most_epochs=None)
    return Run(run_training(settings, episodes))


def _source_of(episodes: Episodes | GivenEpisodes | None) -> GivenEpisodes | None:
    if episodes is None or isinstance(episodes, GivenEpisodes):
        return episodes
    if not callable(episodes):
        raise MetasplitError(
            f"episodes is a {type(episodes).__name__}. Give a function of (split, rng, way, count), or TasksetEpisodes."
        )
    return SampledEpisodes(episodes, source_digest(episodes if inspect.isroutine(episodes) else type(episodes)))
