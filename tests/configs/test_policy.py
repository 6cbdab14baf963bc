from datetime import time

import pytest
import yaml
from jsonschema import Draft202012Validator

from configs.errors import UserError
from configs.load.json_schemas import policy_schema
from configs.schema.policy import SHIPPED, policy_names, resolve_policy

POLICY = "version: 1\nmin_replicas: 1\nmax_replicas: 4\n"


def resolved(tmp_path, text):
    (tmp_path / "p.yaml").write_text(POLICY + text)
    return resolve_policy("p.yaml", tmp_path)


def test_three_policies_ship_and_only_cost_scales_to_zero():
    minimums = {name: resolve_policy(name).min_replicas for name in policy_names()}
    assert minimums == {"cost": 0, "latency": 1, "throughput": 1}
    for path in SHIPPED.iterdir():
        assert Draft202012Validator(policy_schema()).is_valid(yaml.safe_load(path.read_text()))


def test_a_name_means_the_shipped_policy_and_a_path_the_file(tmp_path):
    (tmp_path / "cost").write_text(POLICY)
    assert resolve_policy("Cost", tmp_path).min_replicas == 0
    assert resolve_policy("./cost", tmp_path).min_replicas == 1


def test_a_window_is_read_as_people_write_it(tmp_path):
    policy = resolved(
        tmp_path, "schedule: [{days: [Monday, TUES], start: 8:30:00, end: 24:00, min-replicas: 2}]"
    )
    (window,) = policy.schedule
    assert (window.days, window.start, window.end) == (("mon", "tue"), time(8, 30), time(0))
    assert policy.model_validate_json(policy.model_dump_json()) == policy


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("timezone: Europe/Pari", ":4: timezone: .*did you mean `Europe/Paris`"),
        ("timezone: ../x", "is not a time zone"),
        ("load_headroom: 15", ":4: load_headroom: .*0.9"),
        ("schedule: [{start: 8, end: 9:00, min_replicas: 2}]", "start: .*such as 08:30"),
        ("schedule: [{start: 8:00, end: 9:00, min_replicas: 5}]", "is 5, above max_replicas 4"),
        ("schedule: [{start: 8:00, end: 9:00, min_replicas: 2, day: [mon]}]", "did you mean `days`"),
        ("schedule: [{start: 8:00, end: 9:00, min_replicas: 2, days: [mo]}]", r"days\[0\]: .*'mon'"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        resolved(tmp_path, text)
