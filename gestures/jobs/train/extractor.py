"""Trains a data set's own FGD extractor, which sweeps and evaluations share."""

import contextlib
from dataclasses import replace

from upath import UPath

from gestures.common import storage
from gestures.common.errors import InputError
from gestures.corpus.dataset import Dataset
from gestures.corpus.splits import Selection, choose_spans
from gestures.evaluation.metrics.extractor import EXTRACTOR_NAME, Extractor, ExtractorConfig
from gestures.jobs.train.run import TrainingRun, describe_spans
from gestures.models.migrations import get_fingerprint_settings
from gestures.models.serialization import (
    METADATA_FILE,
    MODEL_SUBDIRECTORY,
    copy_model,
    find_model,
    load_generator,
)
from gestures.ray_utils.resources import Placement
from gestures.training.metrics import ProgressCallback


def load_or_train_extractor(
    dataset: Dataset,
    selection: Selection,
    steps: int,
    output_directory: UPath,
    placement: Placement,
    on_progress: ProgressCallback | None = None,
) -> Extractor:
    """Return the extractor of a data set and split. It is trained once, and cached in the data set.

    The caller uses a copy in `output_directory`, so that no other job can change its scale.
    """
    spans = choose_spans(dataset.usable_entries, selection)
    speakers = sorted({span.speaker for span in spans})  # Canonical names, however they were given.
    config = ExtractorConfig(data=selection).override(
        {"training.steps": steps, "data.speakers": speakers}
    )
    key = storage.compute_fingerprint([get_fingerprint_settings(config), describe_spans(spans)])
    cached, private = (root / "extractors" / key for root in (dataset.root, output_directory))
    if not storage.exists(private / MODEL_SUBDIRECTORY / METADATA_FILE):
        if metadata_files := [
            name for name in storage.list_files(cached) if name.endswith(METADATA_FILE)
        ]:
            copy_model((cached / metadata_files[0]).parent, private / MODEL_SUBDIRECTORY)
        else:
            placement = replace(placement, workers=1).resolve_device()
            run = TrainingRun(
                EXTRACTOR_NAME, config, dataset, private, placement, model_class=Extractor
            )
            run.fit(on_progress=on_progress)
            with contextlib.suppress(InputError):  # The data set may be read-only.
                storage.check_writable(cached)
                copy_model(
                    private / MODEL_SUBDIRECTORY,
                    cached / find_model(private)[1].weights_sha256[:16],
                )
    extractor, _ = load_generator(private, Extractor)
    assert isinstance(extractor, Extractor)
    return extractor
