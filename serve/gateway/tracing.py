"""OpenTelemetry spans, for a model whose `engine` has `otlp_traces_endpoint`.

A request's span has a child for each replica that it is sent to, and vLLM's own span is that one's child.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping

from msgspec.structs import asdict, replace
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from configs.schema.fleet import Model
from serve.protocol.frames import Call
from serve.protocol.reports import LoggedRequest

ENDPOINT_OPTION = "otlp_traces_endpoint"
_W3C = TraceContextTextMapPropagator()


def tracer_for(model: Model) -> Tracer:
    """It exports as the model's engine does: to its endpoint, with the `OTEL_` variables of its `env`."""
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    endpoint = str(model.engine[ENDPOINT_OPTION])
    with _environment({name: value for name, value in model.env.items() if name.startswith("OTEL_")}):
        is_http = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") == "http/protobuf"
        provider = TracerProvider(resource=Resource.create({"service.name": "specfleet-gateway"}))
        provider.add_span_processor(
            BatchSpanProcessor(OverHttp(endpoint) if is_http else OverGrpc(endpoint, True))
        )
    return provider.get_tracer("specfleet")


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


class RequestTrace:
    def __init__(self, tracer: Tracer, route: str, headers: Mapping[str, str]) -> None:
        """A client's `traceparent` is continued."""
        self._tracer = tracer
        self._span = tracer.start_span(f"POST {route}", _W3C.extract(headers), SpanKind.SERVER)
        self._attempt: Span | None = None

    def attempt(self, replica: str, call: Call) -> Call:
        """Returns the call with the headers that make the replica's span a child of this attempt's."""
        self._end_attempt()
        attributes: dict[str, str | bool] = {
            "specfleet.replica": replica,
            "specfleet.failover": call.is_retry,
        }
        self._attempt = self._tracer.start_span(
            "replica", set_span_in_context(self._span), SpanKind.CLIENT, attributes
        )
        ours: dict[str, str] = {}
        _W3C.inject(ours, set_span_in_context(self._attempt))
        others = [header for header in call.headers if header[0] not in (b"traceparent", b"tracestate")]
        return replace(
            call, headers=[*others, *((name.encode(), value.encode()) for name, value in ours.items())]
        )

    def lost(self, how: str) -> None:
        if self._attempt:
            self._attempt.set_status(StatusCode.ERROR, f"the replica was lost: {how}")
        self._end_attempt()

    def end(self, line: LoggedRequest) -> None:
        self._end_attempt()
        fields = {name: value for name, value in asdict(line).items() if value is not None and name != "time"}
        self._span.set_attributes({f"specfleet.{name}": value for name, value in fields.items()})
        self._span.set_attribute("http.response.status_code", line.status)
        if line.status >= 500:
            self._span.set_status(StatusCode.ERROR)
        self._span.end()

    def _end_attempt(self) -> None:
        if self._attempt:
            self._attempt.end()
        self._attempt = None
