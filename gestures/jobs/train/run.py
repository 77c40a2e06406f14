"""`gestures train`: runs every stage of one generator, resuming where the run stopped."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import ray
import torch
from upath import UPath

from gestures.common import storage
from gestures.common.errors import InputError, add_error_context
from gestures.common.output_lock import lock_output_directory
from gestures.corpus.dataset import MANIFEST_FILE, Dataset, open_dataset
from gestures.corpus.splits import Span, choose_spans
from gestures.jobs.feature_cache import FeatureCache, load_or_compute_features
from gestures.jobs.train.stage import EarlyStoppingPolicy, StageRunner
from gestures.jobs.tune.locks import NamedLocks
from gestures.models import fine_tuning, migrations
from gestures.models.config import GeneratorConfig
from gestures.models.features import set_statistics
from gestures.models.generator import DatasetMetadata, Generator, Stage
from gestures.models.registry import get_generator_class
from gestures.models.serialization import (
    METADATA_FILE,
    MODEL_SUBDIRECTORY,
    load_generator,
    save_model,
)
from gestures.ray_utils import cluster, resources
from gestures.ray_utils.resources import Placement
from gestures.training import run_record
from gestures.training.checkpoints import CheckpointStore
from gestures.training.metrics import MetricsLogger, MetricsSink, ProgressCallback, RunInfo

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepContext:
    """What a run needs when it is a trial of a sweep."""

    shared_directory: UPath
    locks: NamedLocks
    early_stopping: EarlyStoppingPolicy


def train_generator(
    name: str,
    config: GeneratorConfig,
    data: storage.Location,
    out: storage.Location,
    placement: Placement | None = None,
    init: storage.Location | None = None,
    sink: MetricsSink | None = None,
    on_progress: ProgressCallback | None = None,
) -> UPath:
    """Train the generator `name` in the run directory `out`, and return its model directory."""
    dataset, directory = open_dataset(data), storage.resolve_path(out)
    with lock_output_directory(directory):
        training = TrainingRun(name, config, dataset, directory, placement or Placement(), init)
        if training.is_finished:
            logger.info("%s is already finished; to continue, use --init with another --out", out)
        else:
            training.check_cluster(training.record)
            device, worker_count = training.placement.device, training.placement.workers
            logger.info("training on %ss, with --workers %d", device.upper(), worker_count)
            training.fit(sink, on_progress)
    return training.model_directory


class TrainingRun:
    """One run. The constructor validates everything that does not need a cluster."""

    def __init__(
        self,
        name: str,
        config: GeneratorConfig,
        dataset: Dataset,
        directory: UPath,
        placement: Placement,
        init: storage.Location | None = None,
        model_class: type[Generator] | None = None,
    ):
        self.name, self.dataset, self.placement = name, dataset, placement
        self.directory, self.model_directory = directory, directory / MODEL_SUBDIRECTORY
        model_class = model_class or get_generator_class(name)
        with add_error_context("data.speakers"):
            self.spans = choose_spans(dataset.manifest.takes, config.data)
        self.training_spans = [span for span in self.spans if span.split == "train"]
        if not self.training_spans:
            raise InputError(
                f"{dataset.root}: has no training takes; prepare it again with --split FILE"
            )
        self.initial_generator: Generator | None
        self.initial_generator, metadata = load_generator(init) if init else (None, None)
        self.initial_uses_words = bool(metadata and metadata.text_encoder)
        self.identity: dict[str, Any] = {
            "generator": name,
            "init": metadata and metadata.weights_sha256[:16],
            "config": config.model_dump(mode="json"),
            "dataset": describe_spans(self.spans),
        }
        self.record = run_record.read_record(directory / run_record.RUN_RECORD_FILE)
        if self.record:
            config = self._check_resume(self.record, config, model_class)
        self.is_finished = storage.exists(self.model_directory / METADATA_FILE)
        if self.is_finished and not self.record:
            raise InputError(f"{directory}: already holds a model; choose another --out")
        if self.is_finished:
            return

        encoder = config.text_encoder()
        self.text_encoder = encoder and encoder.pin_revision()
        speakers = sorted({span.speaker for span in self.training_spans})
        speakers += [s for s in metadata.cast.speakers if s not in speakers] if metadata else []
        dataset_metadata = DatasetMetadata(
            skeleton=dataset.skeleton,
            speakers=tuple(speakers),
            word_width=self.text_encoder.get_width() if self.text_encoder else 0,
        )
        torch.manual_seed(config.training.seed)
        self.generator = model_class(config, dataset_metadata)
        if self.initial_generator:
            with add_error_context(init):
                fine_tuning.inherit_weights(self.generator, self.initial_generator)
        else:
            self.generator.load_pretrained()
        _check_sequence_count(self.generator, self.training_spans, placement.workers)

    def _check_resume(
        self, record: run_record.Record, config: GeneratorConfig, model_class: type[Generator]
    ) -> GeneratorConfig:
        """Return `config` with the defaults that the run started with, if it is the same run."""
        stored_identity = record["identity"]
        if stored_identity["generator"] == self.name:
            stored = migrations.parse_stored_config(model_class, stored_identity["config"])
            presets = migrations.load_stored_presets(self.name, model_class, record)
            config = migrations.restore_stored_defaults(
                config, stored, model_class.presets, presets
            )
            stored_identity = stored_identity | {"config": stored.model_dump(mode="json")}
        identity = self.identity | {"config": config.model_dump(mode="json")}
        run_record.check_identity(
            self.directory, stored_identity, identity, "config.training.minutes"
        )
        return config

    def check_cluster(self, record: run_record.Record | None = None) -> None:
        """Connect and wait for the workers. `record` is that of the run or sweep being resumed."""
        cluster.connect_to_ray()
        if record and record["device"] == "gpu" and self.placement.device == "auto":
            self.placement = replace(self.placement, device="gpu")  # GPU nodes may be starting.
        self.placement = self.placement.resolve_device()
        batch_size = self.generator.config.training.batch_size
        if batch_size % self.placement.workers:
            workers, supply = resources.plan_workers(self.placement), ray.cluster_resources()
            prefix = (
                "" if workers.fits_in(supply) else f"{workers.describe_shortfall(supply)}; also, "
            )
            raise InputError(
                f"{prefix}training.batch_size is {batch_size}, which is not divisible by "
                f"--workers {workers.count}; set it to a multiple of --workers"
            )
        resources.wait_for_workers(self.placement)
        resources.check_shared_directory(self.dataset.root, MANIFEST_FILE)
        resources.check_shared_output(self.directory)

    def load_features(self, fallback_directory: UPath | None = None) -> FeatureCache:
        features = self.generator.features.model_copy(update={"text": self.text_encoder})
        pivot = self.generator.poses.pivot if self.initial_generator else None
        return load_or_compute_features(
            self.dataset, self.spans, features, fallback_directory or self.directory, pivot
        )

    def fit(
        self,
        sink: MetricsSink | None = None,
        on_progress: ProgressCallback | None = None,
        sweep: SweepContext | None = None,
    ) -> None:
        """Train the remaining stages and save the model, unless early stopping ends the run."""
        generator, config = self.generator, self.generator.config
        record = self.record or run_record.create_record(
            self.directory / run_record.RUN_RECORD_FILE,
            self.identity,
            device=self.placement.device,
            presets=migrations.dump_presets(type(generator)),
        )
        info = RunInfo(
            record["id"], self.directory.name, {"generator": self.name, **config.to_flat_dict()}
        )
        with MetricsLogger(self.directory, info, sink, on_progress) as metrics_logger:
            metrics_logger.report_progress("features", 0)
            with sweep.locks.hold_lock("features") if sweep else nullcontext():
                cache = self.load_features(sweep.shared_directory if sweep else None)
            metrics_logger.report_progress("features", 1)
            set_statistics(generator, cache.load_statistics())
            if initial := self.initial_generator:
                fine_tuning.inherit_statistics(generator, initial, self.initial_uses_words)
            if config.pose.mirror and not generator.poses.can_mirror:
                logger.warning("the skeleton is not symmetric, so pose.mirror is ignored")
            has_words = len(cache.vocabulary["keys"]) > 0
            if self.text_encoder and not has_words:
                logger.warning("the data set has no transcripts, so this model will not use words")
            if not all(
                self._fit_stage(s, cache, metrics_logger, sweep) for s in generator.stages()
            ):
                return
        trained_on = {
            "kind": self.dataset.manifest.kind,
            **self.identity["dataset"],
            "takes": sorted({span.take for span in self.training_spans}),
            "init": self.identity["init"],
        }
        text_encoder = self.text_encoder if has_words else None
        save_model(self.model_directory, self.name, generator, text_encoder, trained_on)

    def _fit_stage(
        self,
        stage: Stage,
        cache: FeatureCache,
        metrics_logger: MetricsLogger,
        sweep: SweepContext | None,
    ) -> bool:
        """Return False if early stopping ended the stage."""
        generator, stages = self.generator, self.generator.stages()
        fraction = stage.share / sum(other.share for other in stages)
        path, policy, lock = self.directory / "stages" / stage.name, None, None
        if sweep and stage.name == stages[-1].name:
            policy = sweep.early_stopping
        elif sweep:
            path = sweep.shared_directory / f"{stage.name}-{self._fingerprint_stage(stage)}"
            lock = sweep.locks.hold_lock(path.name)
        metrics_logger.report_progress(stage.name, 0)
        with lock or nullcontext():
            result = StageRunner(
                generator, stage, fraction, cache, CheckpointStore(path), metrics_logger, policy
            ).fit(self.placement)
        metrics_logger.write_files(include_plot=True)
        if result:
            generator.load_state_dict(generator.state_dict() | result.tensors)
            metrics_logger.report_progress(stage.name, 1)
        return result is not None

    def _fingerprint_stage(self, stage: Stage) -> str:
        """Return a key that is equal for any two trials in which `stage` has the same result."""
        ignored_prefixes = tuple(f"{key}." for key in (*stage.ignores, "smooth"))
        settings = {
            key: value
            for key, value in migrations.get_fingerprint_settings(self.generator.config).items()
            if not f"{key}.".startswith(ignored_prefixes)
        }
        dependencies = [other for other in self.generator.stages() if other.name in stage.needs]
        return storage.compute_fingerprint(
            [settings, list(map(self._fingerprint_stage, dependencies))]
        )


def describe_spans(spans: list[Span]) -> dict[str, Any]:
    """Return the durations and a fingerprint of the training and validation spans."""
    spans = [span for span in spans if span.split != "test"]
    seconds = {
        f"{split}_seconds": round(sum(span.seconds for span in spans if span.split == split), 2)
        for split in ("train", "val")
    }
    return seconds | {"fingerprint": storage.compute_fingerprint(spans)}


def _check_sequence_count(generator: Generator, spans: list[Span], worker_count: int) -> None:
    frame_count = generator.timing.chunk * max(stage.chunks for stage in generator.stages())
    seconds = frame_count / generator.features.fps
    if (sequence_count := sum(round(span.seconds / seconds) for span in spans)) < worker_count:
        raise InputError(
            f"the training takes hold {sequence_count} sequences of {seconds:.1f} s, too few "
            f"chunks for --workers {worker_count}; use more data, fewer workers or shorter chunks"
        )
