"""TorchServe's management API."""

import asyncio
import os
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import AliasChoices, AliasGenerator, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headstart.deployment.base import Capacity
from headstart.deployment.keys import Count, Positive
from headstart.deployment.torchserve.model import NAME
from headstart.errors import RequestError
from headstart.server.ledger import Ledger
from headstart.server.middleware.body_limit import max_body_of
from headstart.server.protocols.field_names import EFFECTS
from headstart.server.protocols.fields import Fields
from headstart.server.protocols.handlers.base import Json, parse_json, parsed
from headstart.server.protocols.predictions import errors
from headstart.server.protocols.predictions.errors import respond
from headstart.server.protocols.torchserve.keys import KeyFile
from headstart.server.registry import Registry
from headstart.server.served_model import ServedModel

_Workers = Annotated[int, Field(ge=0, le=1024)]


class _Parameters(Fields):
    """The parameters of a management request, from its query or its JSON body."""

    irrelevant = frozenset(EFFECTS)


class Registration(_Parameters):
    """The parameters of POST /models, in snake case or camel case."""

    model_config = ConfigDict(
        alias_generator=AliasGenerator(
            validation_alias=lambda name: AliasChoices(name, to_camel(name))
        )
    )

    url: str
    model_name: Annotated[str, Field(pattern=NAME)] | None = None
    handler: str | None = None
    batch_size: Positive | None = None
    max_batch_delay: Count | None = None
    response_timeout: Count | None = None
    initial_workers: _Workers = 0
    synchronous: bool = True


class _Scaling(_Parameters):
    min_worker: _Workers = 1
    max_worker: _Workers | None = None
    synchronous: bool = False


class _Page(_Parameters):
    limit: Count = 100
    next_page_token: Count = 0


class _Renewal(BaseModel):
    type: Literal["inference", "management"]


class Management:
    """The routes that list, register, scale and remove models. Without `load`, it is read-only."""

    def __init__(
        self,
        registry: Registry,
        ledger: Ledger,
        load: Callable[[Registration], ServedModel] | None,
        keys: KeyFile | None,
    ) -> None:
        self._registry, self._ledger, self._load, self._keys = registry, ledger, load, keys
        self._loading = asyncio.Lock()
        routes = [
            Route("/token", self._renew),
            *(Route(path, self._list) for path in ("/models", "/models/")),
            *(Route(path, self._register, methods=["POST"]) for path in ("/models", "/models/")),
            Route("/models/{model}/{version}/set-default", self._set_default, methods=["PUT"]),
        ]
        for path in ("/models/{model}", "/models/{model}/", "/models/{model}/{version}"):
            by_method = {"GET": self._describe, "PUT": self._scale, "DELETE": self._unregister}
            routes += [Route(path, each, methods=[method]) for method, each in by_method.items()]
        self.app = Starlette(routes=routes, exception_handlers=errors.HANDLERS)

    async def _list(self, request: Request) -> Response:
        page = parsed(_Page, _query(request))
        first, limit = page.next_page_token, min(page.limit, 100) or 100
        models = self._registry.defaults[first : first + limit]
        more = {"nextPageToken": str(first + limit)} if len(models) == limit else {}
        return respond(
            {**more, "models": [{"modelName": m.name, "modelUrl": m.url} for m in models]}
        )

    async def _describe(self, request: Request) -> Response:
        wants_all = request.path_params.get("version") == "all"
        found = (
            self._registry.versions(request.path_params["model"])
            if wants_all
            else [self._find(request)]
        )
        return respond([_description(each, self._ledger.num_queued(each)) for each in found])

    async def _register(self, request: Request) -> Response:
        load, body = self._check_may_change(), await request.body()
        is_json = body and "json" in request.headers.get("content-type", "")
        fields = parse_json(body, max_body_of(request.scope)) if is_json else _query(request)
        params = parsed(Registration, fields)
        async with self._loading:  # one at a time, while the others go on serving
            served = await asyncio.to_thread(load, params)
            self._registry.add(served)
        workers = served.capacity.workers
        if workers and not params.synchronous:
            return _status("Processing worker updates...", 202)
        advice = "" if workers else ". Use scale workers API to add workers for the model."
        return _status(
            f'Model "{served.name}" Version: {served.version} '
            f"registered with {workers} initial workers{advice}"
        )

    async def _scale(self, request: Request) -> Response:
        self._check_may_change()
        served, params = self._find(request), parsed(_Scaling, _query(request))
        max_workers = params.min_worker if params.max_worker is None else params.max_worker
        if max_workers < params.min_worker:
            raise RequestError("max_worker cannot be less than min_worker.")
        served.scale(Capacity(min_workers=params.min_worker, max_workers=max_workers))
        if not params.synchronous:
            return _status("Processing worker updates...", 202)
        version = f", version: {served.version}" if "version" in request.path_params else ""
        return _status(f"Workers scaled to {params.min_worker} for model: {served.name}{version}")

    async def _set_default(self, request: Request) -> Response:
        self._check_may_change()
        self._registry.set_default(served := self._find(request))
        return _status(
            f'Default version successfully updated for model "{served.name}" to "{served.version}"'
        )

    async def _unregister(self, request: Request) -> Response:
        self._check_may_change()
        self._registry.remove(served := self._find(request))
        return _status(f'Model "{served.name}" unregistered')

    async def _renew(self, request: Request) -> Response:
        if self._keys is None:
            raise HTTPException(404, "Token authorization is off, so there are no keys to renew.")
        return respond(self._keys.renew(parsed(_Renewal, _query(request)).type))

    def _find(self, request: Request) -> ServedModel:
        return self._registry.find(request.path_params["model"], request.path_params.get("version"))

    def _check_may_change(self) -> Callable[[Registration], ServedModel]:
        if self._load is None:
            raise HTTPException(
                405, "The management API is read-only. Start with --enable-model-api."
            )
        return self._load


def _query(request: Request) -> dict[str, str]:
    return {name: value for name, value in request.query_params.items() if value}


def _status(message: str, code: int = 200) -> Response:
    return respond({"status": message}, code)


def _description(served: ServedModel, num_queued: int) -> Json:
    capacity, client = served.capacity, served.client
    worker = {
        "startTime": datetime.fromtimestamp(served.created, UTC)
        .isoformat(timespec="milliseconds")
        .replace("+00:00", "Z"),
        "status": "READY" if client.healthy else "UNLOADING",
        "memoryUsage": client.sizes.weight_bytes,
        "pid": os.getpid(),
        "gpu": False,
    }
    return {
        "modelName": served.name,
        "modelVersion": served.version,
        "modelUrl": served.url,
        "runtime": "python",
        "minWorkers": capacity.workers,
        "maxWorkers": max(capacity.workers, capacity.max_workers or 0),
        "batchSize": capacity.batch_size or 1,
        "maxBatchDelay": 100 if capacity.max_batch_delay is None else capacity.max_batch_delay,
        "responseTimeout": capacity.response_timeout or 120,
        "loadedAtStartup": served.loaded_at_start,
        "workers": [
            {"id": str(9000 + index)} | worker for index in range(min(capacity.workers, 1024))
        ],
        "jobQueueStatus": {
            "remainingCapacity": max(0, (capacity.queue_size or 0) - num_queued),
            "pendingRequests": num_queued,
        },
    }
