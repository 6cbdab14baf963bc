"""Which pins outlast a deploy."""

import pytest

from configs.schema.fleet import Model
from serve.state import live_state, pins


def model(name="m", engine=(), **speculation):
    drafting = {"method": "ngram", "k": 3, "max_k": 7} | speculation
    return Model(name=name, model="a/b", engine=dict(engine), speculation=drafting)


@pytest.mark.parametrize(
    ("files", "pin"),
    [
        ([[model()]], 5),
        ([[model(engine={"seed": 1})]], 5),
        ([[model(), model("other", k=1)]], 5),
        ([[model(k=2)]], None),
        ([[model(k="adaptive", engine={"seed": 1})]], None),
        ([[model(k=2)], [model()]], None),
        ([[model(max_k=4)]], None),
        ([[model("other")], [model()]], None),
        ([[Model(name="m", model="a/b")], [model()]], None),
    ],
)
def test_a_pin_lasts_only_while_every_file_since_has_the_same_k_and_allows_it(kv, files, pin):
    pins.follow([model()])
    live_state.operators_k("m").write(5)
    for models in files:
        pins.follow(models)
    assert live_state.operators_k("m").read() == pin


def test_a_model_that_was_deleted_by_hand_comes_back_without_its_pin(kv):
    pins.follow([model()])
    live_state.operators_k("m").write(0)
    assert pins.lasting([model()]) == {"m": 0}
    assert pins.follow([model()], added=["m"]) == ["m"]
    assert live_state.operators_k("m").read() is None
