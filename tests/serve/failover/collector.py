"""A stand-in for an OpenTelemetry collector, on loopback."""

import contextlib
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
        scopes = (scope for resource in sent.resource_spans for scope in resource.scope_spans)
        self.server.spans += [span for scope in scopes for span in scope.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Receiver)
        self.url, self.spans = f"http://127.0.0.1:{self.server_port}/v1/traces", []

    def shapes(self):
        """For each trace, its spans' names with their parents'."""
        spans, traces = list(self.spans), defaultdict(list)
        names = {span.span_id: span.name for span in spans}
        for span in spans:
            traces[span.trace_id].append((span.name, names.get(span.parent_span_id, "")))
        return list(map(sorted, traces.values()))


@contextlib.contextmanager
def collector():
    with Collector() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
