"""The few calls that we make to Grafana's HTTP API. Only this file knows grafana-api."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from grafana_api.grafana_api import GrafanaException  # type: ignore[import-untyped]
from grafana_api.grafana_face import GrafanaFace  # type: ignore[import-untyped]

from cluster.common.urls import is_local, parse_url, with_https_note
from cluster.monitoring.dashboards import Dashboard
from configs.errors import UserError
from configs.schema.credentials import HIDDEN

TOKEN_VARIABLE = "GRAFANA_TOKEN"
TIMEOUT_S = 20

_ADVICE = {
    401: f"check {TOKEN_VARIABLE}",
    403: "the token's service account needs the Editor role",
    404: "check that this is Grafana's own URL",
}


class Meta(msgspec.Struct, frozen=True, rename="camel"):
    folder_uid: str = ""
    provisioned: bool = False


class Stored(msgspec.Struct, frozen=True):
    dashboard: Dashboard
    meta: Meta = Meta()


class _Folder(msgspec.Struct, frozen=True):
    uid: str
    title: str


def token_from_environment() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token:
        raise UserError(
            f"set {TOKEN_VARIABLE} to the token of a Grafana service account with the Editor role"
        )
    if not re.fullmatch(r"[!-~]+", token):
        raise UserError(f"{TOKEN_VARIABLE} must hold the token alone: no spaces, and only ASCII")
    return token


class Grafana:
    def __init__(self, address: str, token: str) -> None:
        url = parse_url("--grafana", address)
        self.url, self._address = url.geturl(), address
        self._token = token
        prefix = f"{url.path}/".lstrip("/")
        self._face = GrafanaFace(token, url.netloc, None, prefix, url.scheme, timeout=TIMEOUT_S)
        self._face.api.s.hooks["response"].append(self._require_json)
        if url.scheme == "http" and is_local(url):
            self._face.api.s.trust_env = False  # HTTP_PROXY would take the token off this host.

    def find(self, uid: str) -> Stored | None:
        with self._asking(f"read the dashboard {uid}"):
            try:
                return msgspec.convert(self._face.dashboard.get_dashboard(uid), Stored)
            except GrafanaException as error:
                if error.status_code == 404:
                    return None
                raise

    def folder_uid(self, title: str) -> str:
        """Makes the folder if there is none."""
        with self._asking(f"find or make the folder {title!r}"):
            for folder in msgspec.convert(self._face.folder.get_all_folders(), list[_Folder]):
                if folder.title == title:
                    return folder.uid
            return msgspec.convert(self._face.folder.create_folder(title), _Folder).uid

    def save(self, dashboard: Dashboard, folder_uid: str) -> None:
        """Grafana refuses if its own copy is not at `dashboard["version"]`."""
        request = {"dashboard": dashboard, "folderUid": folder_uid, "overwrite": False}
        with self._asking(f"save the dashboard {dashboard['uid']}"):
            self._face.dashboard.update_dashboard(request | {"message": "specfleet dashboards"})

    def _require_json(self, response: Any, **_: object) -> None:
        """A redirect would turn a POST into a GET, and grafana-api trips over a proxy's error page."""
        if response.is_redirect:
            place = self._quoted(response.headers["location"].partition("?")[0])
            raise UserError(f"{self.url} redirects to {place}; give Grafana's own URL, past any login page")
        with contextlib.suppress(ValueError):
            if isinstance(response.json(), dict | list):
                return
        raise UserError(f"{self.url} answers HTTP {response.status_code}, but not as Grafana does")

    @contextlib.contextmanager
    def _asking(self, what: str) -> Iterator[None]:
        try:
            yield
        except GrafanaException as error:
            said = error.response.get("message", "") if isinstance(error.response, dict) else ""
            problem = f"{self.url} would not {what} (HTTP {error.status_code}: {self._quoted(said)})"
            raise UserError("; ".join(filter(None, (problem, _ADVICE.get(error.status_code))))) from None
        except msgspec.ValidationError:
            raise UserError(f"{self.url} answers, but not as Grafana does") from None
        except (OSError, ValueError) as error:
            problem = f"no Grafana answers at {self.url} ({self._quoted(_root(error))})"
            raise UserError(with_https_note(problem, self._address)) from None

    def _quoted(self, theirs: object) -> str:
        return " ".join(str(theirs).replace(self._token, HIDDEN).split())[:200]


def _root(error: BaseException) -> BaseException:
    cause = error.__cause__ or error.__context__
    return _root(cause) if cause else error
