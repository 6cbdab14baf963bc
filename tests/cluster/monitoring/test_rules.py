"""The alerts and the panels' arithmetic, under `promtool test rules`, on made-up histories."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from cluster.monitoring.dashboards import dashboards
from cluster.monitoring.prometheus import rules
from tests.cluster.monitoring.live import filled_in, program
from tests.cluster.monitoring.made_up import MODEL, NODES, history

RULES = {rule["alert"]: rule for group in yaml.safe_load(rules())["groups"] for rule in group["rules"]}
HEALTHY_MINUTES, CHANGED_MINUTES = 20, 25
IDLE = {"requests": 0, "drafted": 0}
AT_K0 = {"k": 0, "gain": 1, "drafted": 0}
NO_REPLICA = IDLE | {"replicas": 0}

FIRING = {
    "no node answers": ("Unreachable", {"down": NODES}),
    "no node is listed": ("Unreachable", {"gone": NODES}),
    "a node does not answer": ("NodeLost", {"down": ("worker",)}),
    "a node has left": ("NodeLost", {"gone": ("worker",)}),
    "a tenth of first tokens are slow": ("FirstTokenSlow", {"slow": (0.1, 1.1, 0.02)}),
    "all just miss an odd target": ("FirstTokenSlow", {"first_token_target_s": 0.3, "first_token_s": 0.32}),
    "a tenth of streams are slow": ("TokensSlow", {"slow": (0.1, 0.2, 0.06)}),
    "all streams are slow": ("TokensSlow", {"per_token_s": 9}),
    "the queue is full": ("RequestsRefused", {"errors": ((429, 3),)}),
    "requests find no replica": ("RequestsRefused", {"errors": ((503, 3),)}),
    "requests fail": ("RequestsFailing", {"errors": ((500, 3),)}),
    "failover fails": ("FailoverFailed", {"failovers": (0, 1)}),
    "engines crash": ("EngineCrashing", {"crashes": 2}),
    "a replica is back without its drafter": ("DrafterDisabled", {"disabled": True}),
    "acceptance falls to a quarter": ("AcceptanceCollapsed", {"acceptance": 0.2}),
    "the controller gives up on the drafter": ("AcceptanceCollapsed", AT_K0 | {"useless": True}),
    "a pinned K loses": ("SpeculationLosing", {"pinned": True, "gain": 0.8}),
    "the pool is lost": ("PoolLost", AT_K0 | {"linked": False}),
    "the pool is late": ("PoolLate", {"late": 60}),
    "no replica starts": ("NoReplica", NO_REPLICA),
    "none starts from zero": ("NoReplica", NO_REPLICA | {"wanted": 0, "granted": 0, "waiting": 1}),
    "the cluster is full": ("NoCapacity", {"wanted": 4}),
    "a granted replica never starts": ("ReplicasMissing", {"wanted": 3, "granted": 3}),
    "load outgrows the maximum": ("AtMaximum", {"max": 2, "capacity_per_s": 0.8}),
    "requests queue at the maximum": ("AtMaximum", {"max": 2, "waiting": 5}),
}
QUIET = {
    "healthy": {},
    "idle": IDLE,
    "idle, with old estimates": IDLE | {"pinned": True, "gain": 0.8, "useless": True},
    "K=0 under load": AT_K0,
    "K=0 under load, with a few unlucky probes": AT_K0 | {"drafted": 5, "acceptance": 0.2},
    "a useless drafter that was turned off": AT_K0 | {"useless": True, "pinned": True},
    "scaled to zero": NO_REPLICA | {"wanted": 0, "granted": 0},
    "at the maximum, with room": {"max": 2},
    "harder text": {"acceptance": 0.5},
    "all just meet an odd target": {"first_token_target_s": 0.3, "first_token_s": 0.28},
    "a few slow requests": {"slow": (0.03, 2, 0.1)},
    "a slow trickle": {"requests": 1, "first_token_s": 3, "per_token_s": 0.2},
    "clients' own mistakes": {"errors": ((400, 30), (499, 30))},
    "one crash that failover hid": {"crashes": 1, "failovers": (5, 0)},
    "a pool that is seldom late": {"late": 3},
}
PASSING = {
    "a start from zero": (8, NO_REPLICA | {"waiting": 3}),
    "a slow start": (15, {"wanted": 3, "granted": 3}),
    "a pool's restart": (4, AT_K0 | {"linked": False}),
    "a burst": (2, {"errors": ((429, 100),), "first_token_s": 4, "wanted": 4}),
    "a missed scrape": (1, {"down": ("worker",)}),
}


@pytest.fixture
def expect(tmp_path):
    def check(phases, expected):
        """`expected` maps each query to its samples at the end of the history."""
        end = f"{sum(length for length, _ in phases) - 1}m"
        queries = [
            {
                "expr": query,
                "eval_time": end,
                "exp_samples": [{"labels": k, "value": v} for k, v in samples.items()],
            }
            for query, samples in expected.items()
        ]
        test = {"interval": "1m", "input_series": history(*phases), "promql_expr_test": queries}
        (tmp_path / "rules.yml").write_text(rules())
        (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": ["rules.yml"], "tests": [test]}))
        command = [program("promtool"), "test", "rules", tmp_path / "test.yml"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    return check


EVER_FIRED = 'group by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1d]))'


@pytest.mark.parametrize("case", FIRING)
def test_a_fault_fires_its_alert_and_no_other(expect, case):
    name, changes = FIRING[case]
    about = "" if name in ("Unreachable", "NodeLost") else MODEL
    alert = {f'{{alertname="Specfleet{name}"}}': 1}
    firing = f'count by (alertname) (ALERTS{{alertstate="firing", model="{about}"}})'
    expect([(HEALTHY_MINUTES, {}), (CHANGED_MINUTES, changes)], {EVER_FIRED: alert, firing: alert})


@pytest.mark.parametrize("case", QUIET)
def test_no_alert_fires(expect, case):
    expect([(HEALTHY_MINUTES, {}), (CHANGED_MINUTES, QUIET[case])], {EVER_FIRED: {}})


@pytest.mark.parametrize("case", PASSING)
def test_no_alert_fires_for_what_passes_by_itself(expect, case):
    expect([(HEALTHY_MINUTES, {}), PASSING[case], (15, {})], {EVER_FIRED: {}})


def test_every_alert_is_tested_and_has_its_place_in_the_runbook():
    runbook = (Path(__file__).parents[3] / "docs/runbook.md").read_text()
    assert {f"Specfleet{name}" for name, _ in FIRING.values()} == set(RULES)
    assert re.findall(r"^### (\w+)$", runbook, re.MULTILINE) == list(RULES)
    for name, rule in RULES.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"


def panel_query(title, legend):
    (panel,) = (panel for page in dashboards() for panel in page["panels"] if panel["title"] == title)
    (query,) = (target["expr"] for target in panel["targets"] if target["legendFormat"].endswith(legend))
    return f"round(100 * ({filled_in(query, [MODEL], 240)})) / 100"


def test_panels_add_up_replicas_but_not_what_every_node_repeats(expect):
    model = f'{{model="{MODEL}"}}'
    expected = {
        panel_query("Replicas", "running"): {model: 2},
        panel_query("GPUs", ""): {model: 8},
        panel_query("Load against capacity", "finished"): {model: 2},
        panel_query("Load against capacity", "capacity"): {model: 4},
        panel_query("Refused or failed", ""): {"{}": 0.25},
    }
    expect([(10, {"errors": ((429, 20),)})], expected)


@pytest.mark.parametrize(("last", "shown"), [({"acceptance": 0.5}, 0.5), (AT_K0, 0.8)])
def test_acceptance_is_recent_or_else_the_mean_since_the_start(expect, last, shown):
    query = panel_query("Acceptance by position", "")
    expect([(10, {}), (10, last)], {query: {f'{{model="{MODEL}", position="1"}}': shown}})
