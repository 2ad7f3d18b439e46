"""Exports spans over OTLP/HTTP, without setting OpenTelemetry's global tracer provider.

The SDK is imported only if an endpoint is configured.
"""

from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any, Final, NamedTuple

from streamweir import __version__
from streamweir.common.errors import ConfigError
from streamweir.settings import Configuration

_TRACES_PATH: Final = "/v1/traces"
_EXPORT_TIMEOUT_SECONDS: Final = 3


class SpanEvent(NamedTuple):
    name: str
    attributes: Mapping[str, Any]
    timestamp: float


class Span(NamedTuple):
    """A finished client span, which failed if it has an `error.type`."""

    name: str
    attributes: Mapping[str, Any]
    start: float
    end: float
    traceparent: str
    events: Sequence[SpanEvent] = ()


class Tracer:
    def __init__(self, endpoint: str, headers: Mapping[str, str]) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        default_resource = Resource.create(
            {"service.name": "streamweir", "service.version": __version__}
        )
        resource = default_resource.merge(OTELResourceDetector().detect())
        exporter = OTLPSpanExporter(
            endpoint, headers=dict(headers), timeout=_EXPORT_TIMEOUT_SECONDS
        )
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("streamweir", __version__)

    def add_spans(self, spans: Iterable[Span]) -> None:
        from opentelemetry.trace import SpanKind, StatusCode
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        for name, attributes, start, end, traceparent, events in spans:
            parent = TraceContextTextMapPropagator().extract({"traceparent": traceparent})
            defined_attributes = {
                name: value for name, value in attributes.items() if value is not None
            }
            span = self._tracer.start_span(
                name, parent, SpanKind.CLIENT, defined_attributes, start_time=int(start * 1e9)
            )
            for event in events:
                span.add_event(event.name, event.attributes, int(event.timestamp * 1e9))
            if "error.type" in defined_attributes:
                span.set_status(StatusCode.ERROR)
            span.end(int(end * 1e9))

    def close(self) -> None:
        self._provider.shutdown()


def resolve_tracing_endpoint(config: Configuration) -> str | None:
    """Return the OTLP traces URL, or None. Raises `ConfigError` if the exporter is missing."""
    variables = config.variables
    endpoint = variables.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    base_url = None if endpoint else variables.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    if base_url := str(config.settings.telemetry.otlp_endpoint or base_url or ""):
        endpoint = base_url.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
    if not endpoint or variables.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    try:
        import_module("opentelemetry.exporter.otlp.proto.http.trace_exporter")
    except ImportError:
        raise ConfigError(
            "An OTLP endpoint is set, but its exporter is missing. Run `pip install "
            "'.[tracing]'`, or set OTEL_SDK_DISABLED=true."
        ) from None
    return endpoint


def open_tracer(config: Configuration) -> Tracer | None:
    secrets = config.settings.telemetry.otlp_headers
    headers = {name: value.get_secret_value() for name, value in secrets.items()}
    return Tracer(endpoint, headers) if (endpoint := resolve_tracing_endpoint(config)) else None
