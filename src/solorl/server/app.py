"""The routes of the Tinker API."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import urljoin

from fastapi import FastAPI, Request
from fastapi.responses import FileResponse, JSONResponse, Response
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from solorl.backends.tinker import dialect
from solorl.errors import InputError
from solorl.server import schemas, wire
from solorl.server.limits import Refusal, too_large
from solorl.server.service import Json, Service

B = TypeVar("B", bound=schemas.Body)

_POLL_SECONDS = 25.0  # the SDK hangs up after 45
_SWEEP_SECONDS = 30.0
_DAY = 86_400
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


def create_app(service: Service, api_key: str | None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        sweeping = asyncio.create_task(_sweep(service))
        yield
        sweeping.cancel()
        service.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for (method, route), handler in _Routes(service).table().items():
        # Plain routes: a step makes hundreds of requests, and FastAPI's parameter injection would double their cost.
        app.add_route(f"/api/v1/{route}", _endpoint(handler, api_key), [method])
    app.add_route("/{route:path}", _endpoint(_unsupported, api_key), ["GET", "POST", "PUT", "PATCH", "DELETE"])
    return app


async def _sweep(service: Service) -> None:
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        service.expire(time.monotonic())


def _endpoint(handler: Callable[[Request], Any], api_key: str | None) -> Callable[[Request], Any]:
    async def respond(request: Request) -> Response:
        try:
            _authorize(request, api_key)
            reply = await handler(request)
        except (InputError, ClientDisconnect) as error:
            return JSONResponse({"error": "bad_request", "detail": str(error)}, 400)
        except Refusal as refusal:
            return JSONResponse({"error": refusal.code, "detail": str(refusal)}, refusal.status)
        if isinstance(reply, bytes):
            return Response(reply, media_type="application/x-protobuf")
        return reply if isinstance(reply, Response) else JSONResponse(reply)

    return respond


def _authorize(request: Request, api_key: str | None) -> None:
    # Any page in the user's browser can post to 127.0.0.1. Browsers send this header, and the SDK does not.
    if "origin" in request.headers:
        raise Refusal(403, "forbidden", "This server takes no requests from web pages.")
    if api_key and not secrets.compare_digest(request.headers.get("x-api-key", "").encode(), api_key.encode()):
        raise Refusal(401, "unauthorized", "Send the server's key in X-API-Key, as the SDK does with TINKER_API_KEY.")


async def _unsupported(request: Request) -> None:
    raise InputError(f"solorl serve does not support {request.method} /{request.path_params['route']:.200}.")


def _parse(schema: type[B], body: bytes) -> B:
    try:
        return schema.model_validate_json(body or b"{}")
    except ValidationError as error:
        raise InputError(schemas.explain(error.errors(include_input=False))) from None


class _Routes:
    def __init__(self, service: Service) -> None:
        self.service, self.limit = service, service.limits.request_bytes

    def table(self) -> dict[tuple[str, str], Callable[[Request], Any]]:
        service, plain, numbered = self.service, self._plain, self._numbered
        model = {"model_name": service.admission.name, "max_context_length": service.admission.longest}
        return {
            ("POST", "asample"): plain(schemas.Sample, service.sample),
            ("POST", "retrieve_future"): self._retrieve,
            ("POST", "forward_backward"): self._forward_backward,
            ("POST", "optim_step"): numbered(schemas.OptimStep, service.optim_step),
            ("POST", "save_weights"): numbered(schemas.SaveWeights, service.save_weights),
            ("POST", "save_weights_for_sampler"): numbered(schemas.SaveForSampler, service.save_for_sampler),
            ("POST", "save_weights_external"): numbered(schemas.SaveExternal, service.save_external),
            ("GET", "training_runs/{id}/checkpoints/external_weights/{name}/{file}"): self._external,
            ("POST", "create_model"): plain(schemas.CreateModel, service.create_model),
            ("POST", "load_weights"): plain(schemas.LoadWeights, service.load_weights),
            ("POST", "get_info"): plain(schemas.OfModel, service.get_info),
            ("POST", "create_sampling_session"): plain(schemas.CreateSampler, service.create_sampler),
            ("GET", "samplers/{id}"): self._get_sampler,
            ("POST", "create_session"): plain(schemas.Body, service.create_session),
            ("POST", "session_heartbeat"): plain(schemas.InSession, service.heartbeat),
            ("POST", "sessions/{id}/finish"): self._finish,
            ("DELETE", "training_runs/{id}/checkpoints/{name:path}"): self._delete,
            ("POST", "client/config"): self._constant({"sample_max_concurrent_requests": dialect.LARGEST_BATCH}),
            ("POST", "client/dynamic_config"): self._constant({}),
            ("POST", "telemetry"): self._constant({"status": "accepted"}),
            ("GET", "healthz"): self._constant({"status": "ok"}),
            ("GET", "get_server_capabilities"): self._constant({"supported_models": [model]}),
        }

    async def _read(self, request: Request) -> tuple[bytes, int]:
        """The body, or only its start if it is too large; and its size, as far as known."""
        parts, size, declared = [], 0, int(request.headers.get("content-length", 0))
        async for part in request.stream():
            parts.append(part)
            size += len(part)
            if max(size, declared) > self.limit:
                break
        return b"".join(parts), max(size, declared)

    def _require_fit(self, size: int) -> None:
        if size > self.limit:
            raise too_large("Bytes in one request", size, self.limit)

    async def _body(self, request: Request) -> bytes:
        self._require_fit(int(request.headers.get("content-length", 0)))
        body, size = await self._read(request)
        self._require_fit(size)
        return body

    def _plain(self, schema: type[B], handle: Callable[[B], Json]) -> Callable[[Request], Any]:
        async def route(request: Request) -> Json:
            return handle(_parse(schema, await self._body(request)))

        return route

    def _constant(self, reply: Json) -> Callable[[Request], Any]:
        return self._plain(schemas.Body, lambda _: reply)

    def _numbered(self, schema: type[B], handle: Callable[[B], Json]) -> Callable[[Request], Any]:
        async def route(request: Request) -> Json:
            body = await self._body(request)
            operation = _parse(schemas.Operation, body)
            with self.service.numbered(operation.model_id, operation.seq_id):
                return handle(_parse(schema, body))

        return route

    async def _forward_backward(self, request: Request) -> Json:
        body, size = await self._read(request)
        if (address := wire.read_address(body)) is None:
            self._require_fit(size)
            raise InputError(
                "forward_backward takes protobuf with a model_id and a seq_id. Use version 0.43 of the SDK."
            )
        with self.service.numbered(*address):
            self._require_fit(size)
            return self.service.forward_backward(*address, body)

    async def _retrieve(self, request: Request) -> Any:
        request_id = _parse(schemas.Retrieve, await self._body(request)).request_id
        reply = await self.service.results.retrieve(request_id, _POLL_SECONDS)
        pending = {"type": "try_again", "request_id": request_id, "queue_state": "active"}
        return JSONResponse(pending, 408) if reply is None else reply

    async def _get_sampler(self, request: Request) -> Json:
        return self.service.get_sampler(request.path_params["id"])

    async def _finish(self, request: Request) -> Json:
        self.service.finish(request.path_params["id"], _parse(schemas.Finish, await self._body(request)).reason.type)
        return {}

    async def _external(self, request: Request) -> Any:
        """The addresses of an adapter's files, or one of those. They need the server's key like any other route."""
        store, file = self.service.store, request.path_params["file"]
        record = store.describe(path := "tinker://{id}/external_weights/{name}".format_map(request.path_params))
        if file in _ADAPTER_FILES:
            return FileResponse(await asyncio.to_thread(store.verified, path) / file)
        if file != "external_weights_urls":
            raise InputError(f"A checkpoint hands out {' and '.join(_ADAPTER_FILES)}, and no {file!r:.100}.")
        urls = {name: urljoin(str(request.url), name) for name in _ADAPTER_FILES}
        return {"urls": urls, "expires": record["expires"] or time.time() + _DAY}

    async def _delete(self, request: Request) -> Json:
        store, path = self.service.store, "tinker://{id}/{name}".format_map(request.path_params)
        store.describe(path)
        if failure := await self.service.worker.run(lambda: store.delete(path)):
            raise Refusal(500, "failed", failure["error"])
        return {}
