"""Prometheus metrics, in one registry per runtime. Label cardinality is bounded for any input."""

import os
import tempfile
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Final

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
    multiprocess,
)

from streamweir.common.errors import ConfigError

_DIRECTORY_VARIABLE: Final = "PROMETHEUS_MULTIPROC_DIR"
_MAX_MODEL_LABELS: Final = 200
_MAX_KEY_LABELS: Final = 1000
_OTHER_LABEL: Final = "(other)"
_EXPIRING_KEY_LABEL: Final = "(expiring)"
_BUCKET_SECONDS: Final = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)


@contextmanager
def share_metrics_between_workers() -> Iterator[None]:
    """Set the directory in which workers that start inside this block aggregate their metrics."""
    try:
        temporary_directory = tempfile.TemporaryDirectory(prefix="streamweir-metrics-")
    except OSError:
        raise ConfigError(
            "Cannot create the temporary directory in which workers aggregate their metrics. Set "
            "TMPDIR to a writable directory, or mount a tmpfs on /tmp."
        ) from None
    with temporary_directory as directory:
        os.environ[_DIRECTORY_VARIABLE] = directory
        try:
            yield
        finally:
            del os.environ[_DIRECTORY_VARIABLE]


class Metrics:
    def __init__(self, configured_models: Iterable[str]) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._labeled_models = set(configured_models)
        self._max_model_count = len(self._labeled_models) + _MAX_MODEL_LABELS
        self._labeled_keys: set[str] = set()
        # The names of short-lived keys, which share one label.
        self.expiring_key_names: Container[str] = ()

        def create_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"streamweir_{name}", description, labels, registry=registry)

        def create_histogram(name: str, description: str) -> Histogram:
            name, labels = f"streamweir_{name}_seconds", ("provider", "model")
            return Histogram(name, description, labels, buckets=_BUCKET_SECONDS, registry=registry)

        # `labels` is cached: it validates its arguments and takes a lock, which costs more than
        # `inc`.
        usage_labels = ("key", "provider", "model")
        self._streams = cache(
            create_counter("streams", "Streams that ended.", *usage_labels, "reason").labels
        )
        self._tokens = cache(
            create_counter("tokens", "Tokens billed.", *usage_labels, "type").labels
        )
        self._cost = cache(
            create_counter("cost_usd", "US dollars, where priced.", *usage_labels).labels
        )
        self._first_content = cache(
            create_histogram("first_content", "Time to the first block.").labels
        )
        self._duration = cache(create_histogram("duration", "Time to the terminal event.").labels)
        self._errors = create_counter(
            "errors", "Attempts that failed.", "provider", "model", "code"
        )
        self._retries = create_counter(
            "retries", "Attempts after a stream's first.", "provider", "model"
        )
        self._refusals = create_counter("refusals", "Requests past a key's limits.", "key", "code")
        self._http_errors = create_counter(
            "http_errors", "Responses with an error status.", "status"
        )
        self.open_streams = Gauge(
            "streamweir_open_streams",
            "Model responses under way.",
            multiprocess_mode="livesum",
            registry=registry,
        )

    def add_configured_models(self, names: Iterable[str]) -> None:
        """Gives each `provider/model` its own label, in addition to the bounded ones."""
        new_names = set(names) - self._labeled_models
        self._labeled_models |= new_names
        self._max_model_count += len(new_names)

    def get_key_label(self, key_name: str) -> str:
        if key_name in self.expiring_key_names:
            return _EXPIRING_KEY_LABEL
        if len(self._labeled_keys) < _MAX_KEY_LABELS:
            self._labeled_keys.add(key_name)
        return key_name if key_name in self._labeled_keys else _OTHER_LABEL

    def get_model_label(self, provider: str, model: str, has_succeeded: bool) -> str:
        """A model gets its own label after it has responded, so invalid names share one label."""
        name = f"{provider}/{model}"
        if name not in self._labeled_models:
            if not has_succeeded or len(self._labeled_models) >= self._max_model_count:
                return _OTHER_LABEL
            self._labeled_models.add(name)
        return model

    def record_errors(self, provider: str, model: str, code: str, count: int) -> None:
        self._errors.labels(provider, model, code).inc(count)

    def record_retries(self, provider: str, model: str, count: int) -> None:
        self._retries.labels(provider, model).inc(count)

    def record_usage(
        self, key: str, provider: str, model: str, tokens: Mapping[str, int], cost: float | None
    ) -> None:
        for token_type, count in tokens.items():
            self._tokens(key, provider, model, token_type).inc(count)
        if cost is not None:
            self._cost(key, provider, model).inc(cost)

    def record_streams(
        self,
        key: str,
        provider: str,
        model: str,
        reason: str,
        total_ms: Sequence[int],
        first_content_ms: Sequence[int],
    ) -> None:
        self._streams(key, provider, model, reason).inc(len(total_ms))
        duration_histogram = self._duration(provider, model)
        for milliseconds in total_ms:
            duration_histogram.observe(milliseconds / 1000)
        for milliseconds in first_content_ms:
            self._first_content(provider, model).observe(milliseconds / 1000)

    def record_refusal(self, key: str, code: str) -> None:
        self._refusals.labels(key, code).inc()

    def record_http_error(self, status: int) -> None:
        self._http_errors.labels(status).inc()

    def render_exposition(self, only_key: str | None = None) -> bytes:
        """Render all workers' metrics as Prometheus text. `only_key` hides other keys' series."""
        families = self._registry.collect()
        if directory := os.environ.get(_DIRECTORY_VARIABLE):
            families = _collect_worker_metrics(Path(directory))
        return generate_latest(_FilteredCollector(families, only_key))


@dataclass
class _FilteredCollector:
    families: Iterable[Metric]
    only_key: str | None

    def collect(self) -> Iterator[Metric]:
        for family in self.families:
            # prometheus-client can disable `_created` samples only for the whole process.
            samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            # Other keys are not aggregated either: with two keys, a sum reveals the other's usage.
            if key := self.only_key:
                samples = [sample for sample in samples if sample.labels.get("key", key) == key]
            family.samples = samples
            yield family


def _collect_worker_metrics(directory: Path) -> list[Metric]:
    _remove_dead_worker_gauges(directory)
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry, str(directory))  # type: ignore[no-untyped-call]
    # An embedding program may keep its own metrics in the same directory.
    return [family for family in registry.collect() if family.name.startswith("streamweir_")]


def _remove_dead_worker_gauges(directory: Path) -> None:
    """Remove the open streams of dead workers from the gauge. Their counters are kept."""
    # On Windows, signal 0 is Ctrl-C.
    for path in directory.glob("gauge_livesum_*.db") if os.name == "posix" else ():
        try:
            os.kill(int(path.stem.rpartition("_")[2]), 0)
        except (ProcessLookupError, PermissionError):
            path.unlink(missing_ok=True)
