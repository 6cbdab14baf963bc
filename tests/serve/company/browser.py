"""Chromium, driven by WebDriver's HTTP protocol."""

import base64
import contextlib
import os
import subprocess

import httpx
import psutil

from cluster.bench.servers import free_port
from cluster.common.processes import end
from tests.endpoint import eventually

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-dev-shm-usage", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # Chromium refuses to run as root without it.
]


class Browser:
    def __init__(self, http):
        options = {"goog:chromeOptions": {"args": FLAGS}, "goog:loggingPrefs": {"browser": "SEVERE"}}
        self._http, self._session = http, "/session"
        self._session += "/" + self._post("", capabilities={"alwaysMatch": options})["sessionId"]

    def _post(self, path, **body):
        answer = self._http.post(self._session + path, json=body)
        assert answer.is_success, answer.text
        return answer.json()["value"]

    def _element(self, selector):
        (reference,) = self._post("/element", using="css selector", value=selector).values()
        return f"/element/{reference}"

    def open(self, url):
        self._post("/url", url=url)

    def click(self, selector):
        self._post(self._element(selector) + "/click")

    def type(self, selector, text):
        self._post(self._element(selector) + "/clear")
        self._post(self._element(selector) + "/value", text=text)

    def run(self, script, *arguments):
        return self._post("/execute/sync", script=script, args=arguments)

    def texts(self, selector):
        """Of the elements that are shown."""
        shown = "[...document.querySelectorAll(arguments[0])].filter((each) => each.checkVisibility())"
        return self.run(f"return {shown}.map((each) => each.textContent)", selector)

    def resize(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 0, "mobile": False}
        self._post("/goog/cdp/execute", cmd="Emulation.setDeviceMetricsOverride", params=metrics)

    def errors(self):
        return [entry["message"] for entry in self._post("/se/log", type="browser")]

    def picture(self):
        return base64.b64decode(self._http.get(f"{self._session}/screenshot").json()["value"])


@contextlib.contextmanager
def chromium():
    port = free_port()
    driver = psutil.Popen(["chromedriver", f"--port={port}"], stdout=subprocess.DEVNULL)
    try:
        eventually(driver.net_connections)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http:
            yield Browser(http)
    finally:
        end([driver, *driver.children(recursive=True)])
