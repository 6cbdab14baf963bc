"""A real Prometheus against stand-ins for two nodes, which have a key and TLS."""

import contextlib
import ssl
import subprocess

from tests.cluster.monitoring.live import filled_in, watching
from tests.cluster.monitoring.stand_ins import listening
from tests.endpoint import eventually

KEY = "k3y-of-the-fleet"
MODELS = ("org/a.b+c v1:x@y_-", "org/aXbbc v1:x@y_-")  # As a pattern, the first matches only the second.


def self_signed(folder, name):
    certificate, key = folder / "fleet.crt", folder / "fleet.key"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1".split()  # noqa: SIM905
    naming = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}"]
    subprocess.run([*request, *naming, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return certificate, context


def test_each_node_is_read_once_and_a_new_one_is_found_while_the_head_is_down(tmp_path):
    certificate, tls = self_signed(tmp_path, "fleet.test")
    nodes = {}

    def node(_method, path, headers, _body):
        if headers["authorization"] != f"Bearer {KEY}":
            return 401, {}
        if path == "/metrics/node":
            return 200, "".join(f'specfleet_replicas{{model="{model}"}} 1\n' for model in MODELS)
        common = {"__metrics_path__": "/metrics/node", "__scheme__": "https"}
        return 200, [{"targets": [at], "labels": common | {"node": name}} for name, at in nodes.items()]

    def answering():
        return sorted(each["labels"]["node"] for each in prometheus.targets() if each["health"] == "up")

    with contextlib.ExitStack() as head, listening(node, tls) as worker, listening(node, tls) as newcomer:
        nodes.update(head=head.enter_context(listening(node, tls)), worker=worker)
        flags = ("--url", f"https://{worker}", "--ca-file", certificate, "--tls-name", "fleet.test")
        with watching(f"https://{nodes['head']}", KEY, flags, interval_s=1) as prometheus:
            eventually(lambda: answering() == ["head", "worker"], 60)
            query = filled_in('max by (model) (specfleet_replicas{model=~"$model"})', MODELS[:1], 4)
            assert [each["metric"] for each in eventually(lambda: prometheus.query(query))] == [
                {"model": MODELS[0]}
            ]

            head.close()
            nodes = {"worker": worker, "newcomer": newcomer}
            eventually(lambda: answering() == ["newcomer", "worker"], 60)
            eventually(lambda: prometheus.alerts() == {"SpecfleetNodeLost"})
