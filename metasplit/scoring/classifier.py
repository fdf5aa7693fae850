"""A classifier of a user's own classes: fitted on a folder of examples, and then used, saved or exported."""

import copy
import io
import itertools
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from metasplit.config.components import build_components, hardware_of
from metasplit.config.composition import nested
from metasplit.config.settings import Settings
from metasplit.data.images import ImageShape, conform, open_picture
from metasplit.errors import MetasplitError
from metasplit.files import check_version, refuse_inside
from metasplit.models.bridge.naming import first_line
from metasplit.models.encoders import TimmEncoder
from metasplit.models.resizing import Resize, Resizing
from metasplit.models.settings import EncoderSettings
from metasplit.outputs import write_output
from metasplit.paths import user_path
from metasplit.runs.checkpoint import checked_bytes, load_checked
from metasplit.runs.export import without_paths
from metasplit.runs.folder import RunFolder
from metasplit.runtime.hardware import resolve_device
from metasplit.schema import build, flatten, merge
from metasplit.scoring.adaptation import Adapter, open_classifying_run, restored_network, run_network
from metasplit.scoring.calibration import Calibrated, HeldOut, calibrate, cross_validate
from metasplit.scoring.discriminant import Discriminant
from metasplit.scoring.examples import distinct_examples, example_files, in_batches, query_files
from metasplit.scoring.prediction import Prediction, UnreadQueries

FORMAT_VERSION = 1
KEYS_WITHOUT_A_RUN = ("encoder.name", "encoder.size", "device")
KEYS_OF_A_SAVED_ONE = ("encoder.name", "device")
NAMED = 5  # classes, or pairs of them, in a summary
PICTURES_AT_ONCE = 128

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Estimate:
    """What cross-validation on the examples found."""

    examples: int
    accuracy: float | None
    margin: tuple[float, float] | None
    """Wilson's 95% interval."""
    confusions: list[tuple[str, str, int]]
    unscored: list[str]
    """The classes that have one example, and so none to hold out."""

    @staticmethod
    def of(held_out: HeldOut | None, classes: list[str], labels: Tensor) -> "Estimate":
        unscored = list(itertools.compress(classes, labels.bincount() == 1))
        if held_out is None:
            return Estimate(len(labels), None, None, [], unscored)
        share, pull = held_out.accuracy, 1.96**2 / held_out.size
        middle, half = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
        confusions = [(classes[one], classes[other], count) for one, other, count in held_out.confusions()]
        return Estimate(
            len(labels), share, ((middle - half) / (1 + pull), (middle + half) / (1 + pull)), confusions, unscored
        )


class Reader:
    """Takes pictures to what a network reads: an encoder's vectors, or else pixels of a run's size."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.encoder = TimmEncoder(settings.encoder, device) if settings.encoder.name else None
        self.batch = self.encoder.batch if self.encoder else PICTURES_AT_ONCE
        self._shape = ImageShape(settings.data.size, settings.data.channels, settings.data.crop)

    def pixels(self, file: str) -> np.ndarray:
        picture = open_picture(file)
        return self.encoder.preprocess(picture) if self.encoder else conform(picture, self._shape).pixels

    def inputs(self, pixels: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(self.encoder(np.stack(pixels)) if self.encoder else np.stack(pixels))

    def module(self) -> nn.Module:
        """The same for RGB pictures of (N, 3, H, W), in PyTorch."""
        if self.encoder:
            return nn.Sequential(Resize(self.encoder.resizing), self.encoder.module)
        shape = self._shape
        return Resize(Resizing(shape.size, shape.channels, shape.scaled, "center" if shape.crop else "squash"))


class Classifier:
    """What `metasplit.fit` gives. Printing it shows its estimated accuracy, and the classes that it confuses most."""

    def __init__(
        self,
        classes: list[str],
        estimate: Estimate,
        reader: Reader,
        network: nn.Module,
        calibrated: Calibrated,
        run: Settings | None,
        examples_folder: Path | None = None,
    ) -> None:
        self.classes, self._estimate, self._run, self._examples_folder = classes, estimate, run, examples_folder
        self._reader, self._network, self._calibrated = reader, network, calibrated

    @property
    def accuracy(self) -> float | None:
        """Cross-validated on the examples, with each class weighing the same. None with one example a class."""
        return self._estimate.accuracy

    @property
    def confusions(self) -> list[tuple[str, str, int]]:
        """Two classes, and how often cross-validation took one for the other. The commonest come first."""
        return list(self._estimate.confusions)

    def __repr__(self) -> str:
        estimate = self._estimate
        fitted = f"{estimate.examples} examples of {len(self.classes)} classes"
        if estimate.accuracy is None or estimate.margin is None:
            return f"Fitted on {fitted}. With one example a class, the accuracy cannot be estimated."
        low, high = estimate.margin
        lines = [
            f"Cross-validated accuracy: {estimate.accuracy:.1%} on {fitted} (95% interval {low:.0%} to {high:.0%})"
        ]
        if estimate.unscored:
            lines.append(f"It leaves out the classes that have only one example: {_some_of(estimate.unscored)}")
            lines.append("These are harder, so the true accuracy is lower, and their `familiar` is left empty.")
        if confusions := estimate.confusions[:NAMED]:
            lines += ["Confused most:", *(f"  {one} and {other} ({count}×)" for one, other, count in confusions)]
        return "\n".join(lines)

    def predict(self, query: str | os.PathLike[str]) -> list[Prediction]:
        """For an image, or each image in a folder. If some cannot be read, the error holds the others' predictions."""
        return self.predict_files(query_files(user_path("query", query)))

    def predict_files(self, files: list[str]) -> list[Prediction]:
        unread: dict[str, str] = {}
        predictions = list(self.label(files, unread))
        if unread:
            raise UnreadQueries(predictions, unread, len(files))
        return predictions

    def label(self, files: list[str], unread: dict[str, str]) -> Iterator[Prediction]:
        """A batch at a time. For each file that gives no picture, `unread` gets the cause."""

        def read(file: str) -> tuple[str, np.ndarray | str]:
            try:
                return file, self._reader.pixels(file)
            except MetasplitError as error:
                return file, str(error)

        alone = set(self._estimate.unscored)
        for batch in in_batches(read, files, self._reader.batch, "labelling"):
            unread |= {file: cause for file, cause in batch if isinstance(cause, str)}
            if sound := {file: pixels for file, pixels in batch if not isinstance(pixels, str)}:
                inputs = self._reader.inputs(list(sound.values()))
                probabilities, familiar = self._calibrated(*_outputs(self._network, inputs))
                confidences, best = (one.tolist() for one in probabilities.max(1))
                labels = [self.classes[index] for index in best]
                # A class of one example has none held out, which would show how far its pictures lie apart.
                marks = [None if one in alone else mark for one, mark in zip(labels, familiar.tolist(), strict=True)]
                yield from map(Prediction, sound, labels, confidences, marks)

    def save(self, path: str | os.PathLike[str]) -> None:
        """For `load_classifier`. An encoder's weights stay outside, and are recognised by their fingerprint."""
        encoder = self._reader.encoder
        stored = {
            "format_version": FORMAT_VERSION,
            "classes": self.classes,
            "estimate": asdict(self._estimate),
            "encoder": asdict(encoder.settings if encoder else EncoderSettings()),
            "run": self._run and asdict(self._run),
            "network": dict(self._network.state_dict()),
            "calibration": dict(self._calibrated.state_dict()),
            "probe": self._probe(),
        }
        self._write(path, checked_bytes(stored))

    def export(self, path: str | os.PathLike[str]) -> None:
        """For `torch.export.load`: from RGB bytes of (N, 3, H, W) to the probabilities and `familiar`."""
        whole = copy.deepcopy(_Whole(self._reader.module(), self._network, self._calibrated))
        for value in whole.cpu().parameters():
            value.data = value.data.contiguous()  # as the archive wants them
        program = _traced(whole.requires_grad_(False), 2)
        (pictures,) = (node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs)
        count = pictures.meta["val"].shape[0]
        if isinstance(count, int) or count.node.expr.is_number:  # as after `len(x)` in a user's model
            logger.warning("This model fixes the size of its batch, so the export takes one picture at a time.")
            program = _traced(whole, 1)
        for node in program.graph.nodes:  # they hold the paths of this machine
            node.meta.pop("stack_trace", None)
        torch.export.save(program, content := io.BytesIO(), extra_files={"classes.json": json.dumps(self.classes)})
        self._write(path, content.getvalue())

    def _write(self, path: str | os.PathLike[str], content: bytes) -> None:
        refuse_inside("output", file := user_path("output", path), self._examples_folder)
        write_output(file, content)

    def _probe(self) -> Tensor:
        """The network's features and outputs for fixed noise, which show whether a run's code is still the same."""
        data = self._run and self._run.data
        shape = (
            (data.array_shape or (data.size, data.size, data.channels)) if data else self._calibrated.examples.shape[1:]
        )
        noise = torch.from_numpy(np.random.default_rng(0).integers(256, size=(2, *shape)))
        return torch.cat(_outputs(self._network, noise), dim=1).cpu()


class _Whole(nn.Module):
    def __init__(self, reader: nn.Module, network: nn.Module, calibrated: Calibrated) -> None:
        super().__init__()
        self.reader, self.network, self.calibrated = reader, network, calibrated

    def forward(self, pictures: Tensor) -> tuple[Tensor, Tensor]:
        probabilities, familiar = self.calibrated(
            *self.network(self.reader(pictures).to(self.calibrated.examples.dtype))
        )
        return probabilities.float(), familiar


def _traced(module: nn.Module, count: int) -> "torch.export.ExportedProgram":
    pictures, free = torch.zeros(count, 3, 37, 53, dtype=torch.uint8), dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    try:
        return torch.export.export(module, (pictures,), dynamic_shapes=(free,), strict=False)
    except Exception as error:  # tracing raises many kinds, and so may a user's model
        raise MetasplitError(
            f"torch.export cannot trace this model: {first_line(error)} Save the classifier instead."
        ) from error


def fit_classifier(support: Path, run: RunFolder | None, overrides: Mapping[str, Any]) -> Classifier:
    """With the run's method and weights or, without a run, with a linear discriminant on an encoder's vectors."""
    if run is None:
        settings = _settings({"encoder": {"name": "dinov2"}}, overrides, KEYS_WITHOUT_A_RUN, "Without run=")
        device = resolve_device(settings.device)
    else:
        components, learned = open_classifying_run(run, overrides)
        settings, device = components.settings, components.hardware.device
        _require_pictures(run, settings)
    classes, files, labels = distinct_examples(example_files(support))
    reader = Reader(settings, device)
    inputs = torch.cat(list(map(reader.inputs, in_batches(reader.pixels, files, reader.batch, "examples"))))
    if run is None:
        network, held_out, calibrated = fit_on_vectors(inputs.to(device), labels)
    else:
        adapter = Adapter(components, learned, inputs, labels)
        network, held_out = adapter.network(), cross_validate(adapter.outputs, labels)
        calibrated = calibrate(*_outputs(network, inputs), labels, held_out)
    if held_out is None:
        logger.warning(
            "With one example a class, none can be held out. So the accuracy cannot be estimated, the confidences are "
            "not calibrated, and `familiar` is left empty. Add a second example to each class."
        )
    estimate = Estimate.of(held_out, classes, labels)
    return Classifier(
        classes, estimate, reader, network, calibrated, without_paths(settings) if run else None, support.resolve()
    )


def fit_on_vectors(vectors: Tensor, labels: Tensor) -> tuple[nn.Module, HeldOut | None, Calibrated]:
    network = Discriminant.fit(vectors, labels)
    held_out = cross_validate(lambda rows: _outputs(Discriminant.fit(vectors[rows], labels[rows]), vectors), labels)
    return network, held_out, calibrate(*_outputs(network, vectors), labels, held_out)


def load_classifier(path: str | os.PathLike[str], **settings: Any) -> Classifier:
    """What `Classifier.save` wrote. You can set `device` and, for an encoder that has moved, `encoder`."""
    file = user_path("classifier", path)
    damaged = MetasplitError(f"{file} is damaged, or is not a saved classifier. Check the path, or fit and save again.")
    try:
        stored = load_checked(file)
        check_version(file, stored, FORMAT_VERSION)
        classes, state, probe = (stored[key] for key in ("classes", "network", "probe"))
        estimate, calibrated = Estimate(**stored["estimate"]), Calibrated(**stored["calibration"])
        values = merge(
            stored["run"] or {}, {"encoder": stored["encoder"], "device": "auto", "compute.kernels": "portable"}
        )
    except (MetasplitError, MemoryError):
        raise
    except OSError as error:
        raise MetasplitError(f"Cannot read {file}: {error.strerror}. Check the path.") from error
    except Exception as error:  # zipfile, pickle and PyTorch each raise many kinds
        raise damaged from error
    keys = KEYS_OF_A_SAVED_ONE if stored["encoder"]["name"] else ("device",)
    chosen = _settings(values, settings, keys, "For a saved classifier")
    run, device = chosen if stored["run"] else None, resolve_device(chosen.device)
    if run:
        components = build_components(run, hardware_of(run), trained=True)
        network: nn.Module = restored_network(components, len(classes), state)
    else:
        network = Discriminant(**state).to(device)
    classifier = Classifier(classes, estimate, Reader(chosen, device), network, calibrated.to(device), run)
    found = classifier._probe()
    if found.shape != probe.shape or not (found - probe).norm() <= 1e-2 * probe.norm():
        raise MetasplitError(f"The model's code has changed since {file} was saved. Restore it, or fit again.")
    return classifier


def _settings(values: Mapping[str, Any], overrides: Mapping[str, Any], keys: tuple[str, ...], case: str) -> Settings:
    changes = flatten(nested(overrides))
    if unknown := [key for key in changes if key not in keys]:
        raise MetasplitError(f"{case} there is no setting {unknown[0]}. You can set {', '.join(keys)}.")
    if "encoder.name" in changes and changes["encoder.name"] in (None, "none"):
        raise MetasplitError(f"{case} an encoder is needed. Drop encoder=, or give a run.")
    return build(Settings, merge(values, changes), stored=keys != KEYS_WITHOUT_A_RUN)


def _require_pictures(run: RunFolder, settings: Settings) -> None:
    if settings.data.array_shape and not settings.encoder.name:
        raise MetasplitError(
            f"{run.path} was trained on arrays, and has no way to read images. Give a run on images, or use run.adapt."
        )
    if settings.data.is_given:
        logger.warning("This run was trained on a program's tasks, whose image transforms `predict` cannot apply.")


def _outputs(network: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    return run_network(network, inputs, are_pictures=inputs.ndim == 4)


def _some_of(names: list[str]) -> str:
    return ", ".join(names[:NAMED]) + f" and {len(names) - NAMED} more" * (len(names) > NAMED)
