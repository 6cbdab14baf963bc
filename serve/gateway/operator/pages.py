"""The console at `/`, and the API's docs at `/docs`. They hold no data, and load nothing from outside."""

import asyncio
import base64
import hashlib
import importlib.util
import re
from pathlib import Path
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from serve.gateway.directory import ModelDirectory
from serve.gateway.model_handle import fetch
from serve.gateway.relay import json_response
from serve.gateway.request_fields import MODEL_ROUTES
from serve.protocol.errors import Refusal

_SWAGGER_FILES = ("swagger-ui-bundle.js", "swagger-ui.css")
_PAGES = {"/": "console.html", "/docs": "docs.html"}
PAGE_ROUTES = (*_PAGES, *(f"/static/{name}" for name in _SWAGGER_FILES))
_DOCUMENTED = (
    *MODEL_ROUTES,
    "/v1/responses/{response_id}",
    "/v1/responses/{response_id}/cancel",
    "/v1/models",
    "/health",
    "/ping",
    "/version",
)


class PageRoutes:
    def __init__(self, directory: ModelDirectory) -> None:
        self._directory = directory

    def routes(self) -> list[Route]:
        return [
            *(Route(path, _page) for path, name in _PAGES.items()),
            *(Route(f"/static/{name}", _swagger_file) for name in _SWAGGER_FILES),
            Route("/openapi.json", self._schema),
        ]

    async def _schema(self, request: Request) -> Response:
        """vLLM's own, for the routes that the fleet serves. Each kind of model has its own routes."""
        handles = {
            each.handle.model.name: each.handle for each in self._directory.visible(request.scope["key"])
        }
        answers = await asyncio.gather(
            *(fetch(each, "/openapi.json") for each in handles.values()), return_exceptions=True
        )
        schemas: list[dict[str, Any]] = [
            msgspec.json.decode(each) for each in answers if isinstance(each, bytes)
        ]
        if not schemas:
            raise Refusal(503, "no model has a replica that describes its API; try again shortly")
        paths = {
            path: each["paths"][path] for path in _DOCUMENTED for each in schemas if path in each["paths"]
        }
        components = {
            "schemas": {
                name: schema for each in schemas for name, schema in each["components"]["schemas"].items()
            },
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        }
        info = schemas[0]["info"] | {"title": "specfleet"}
        return json_response(
            schemas[0] | {"info": info, "paths": paths, "components": components, "security": [{"key": []}]}
        )


async def _page(request: Request) -> Response:
    """Its policy lets it run only its own script, and talk only to this endpoint."""
    page = Path(__file__).with_name(_PAGES[request.scope["path"]]).read_bytes()
    (script,) = re.findall(rb"<script>(.*?)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'self' 'sha256-{digest}'; style-src 'self' 'unsafe-inline'; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    headers = {"content-security-policy": policy, "x-content-type-options": "nosniff"}
    return Response(page, headers=headers, media_type="text/html")


async def _swagger_file(request: Request) -> Response:
    """vLLM ships Swagger UI. Finding its folder does not import it."""
    package = importlib.util.find_spec("vllm")
    if not (package and package.origin):
        raise Refusal(404, "vLLM is not installed on this host")
    folder = Path(package.origin).parent / "entrypoints/serve/instrumentator/static"
    return FileResponse(folder / Path(request.scope["path"]).name)
