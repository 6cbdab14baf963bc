"""The console and the API's docs, in a real browser."""

import pytest

from tests.endpoint import eventually
from tests.serve.company.browser import chromium

pytestmark = pytest.mark.engine

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


def unlock(browser, fleet, key):
    browser.open(fleet.server.url)
    browser.run("sessionStorage.clear()")
    browser.open(fleet.server.url)
    eventually(lambda: browser.texts("#unlock"))
    browser.type("#key", key)
    browser.click("#unlock button")


def send(browser, prompt):
    eventually(lambda: browser.run("return document.querySelector('#model').value"))
    browser.type("#prompt", prompt)
    browser.click("#send")
    eventually(lambda: browser.texts("#send") == ["Send"], 120)


def test_a_newcomer_unlocks_it_sees_drafts_accepted_and_pins_k(browser, fleet):
    fleet.set_k(3)
    unlock(browser, fleet, "skops")
    eventually(lambda: browser.texts("#models h2") == ["chat", "embed", "rank"])
    browser.errors()  # The first request had no key.
    send(browser, "Hello")
    runs = len(browser.texts("#answer .step"))
    eventually(lambda: "ops" in browser.texts("#usage td"))
    browser.click(".pin option[value='0']")
    eventually(lambda: fleet.speculation()["k"] == 0)
    send(browser, "Hello")
    assert browser.texts("#answer")[0]
    assert len(browser.texts("#answer .step")) < runs / 2  # A busy server may send two steps at once.
    for width in (1280, 360):
        browser.resize(width, 800)
        assert browser.run("return document.documentElement.scrollWidth") <= width
    assert browser.errors() == []


def test_a_wrong_key_is_told_so_and_a_teams_key_sees_only_its_own(browser, fleet):
    unlock(browser, fleet, "wrong")
    eventually(lambda: browser.texts("#problem") == ["The fleet does not accept that key."])
    unlock(browser, fleet, "skapp")
    send(browser, "Hello")
    assert set(eventually(lambda: browser.texts("#usage td:first-child"))) == {"app"}
    assert not browser.texts(".pin")


def test_a_models_markup_stays_text(browser, fleet):
    unlock(browser, fleet, "skapp")
    eventually(lambda: browser.texts("#playground"))
    forced = """
        const [markup, plain] = [arguments[0], window.fetch];
        const options = { structured_outputs: { choice: [markup] } };
        const extended = (body) => body && JSON.stringify({ ...JSON.parse(body), ...options });
        window.fetch = (path, asked) => plain(path, { ...asked, body: extended(asked.body) });
    """
    browser.run(forced, MARKUP)
    send(browser, "Hello")
    assert browser.texts("#answer") == [MARKUP]
    assert browser.run("return [document.title, document.querySelector('#answer :not(span)')]") == [
        "specfleet",
        None,
    ]


def test_the_docs_list_the_routes_of_every_kind_of_model(browser, fleet):
    unlock(browser, fleet, "skapp")
    eventually(lambda: browser.texts("#playground"))
    browser.click("header a")
    paths = eventually(lambda: browser.texts(".opblock-summary-path"), 60)
    assert {"/v1/chat/completions", "/v1/embeddings", "/v1/rerank"} <= {
        each.replace("\u200b", "") for each in paths
    }
