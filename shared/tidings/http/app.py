"""Builds a service's Litestar application."""

from importlib.metadata import version

from litestar import Litestar
from litestar.config.cors import CORSConfig
from litestar.datastructures import State
from litestar.di import Provide
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin

from tidings.auth.settings import AuthSettings
from tidings.auth.tokens import Tokens
from tidings.http import health
from tidings.http.access import check_access, provide_caller
from tidings.http.observing import observe
from tidings.http.openapi import openapi
from tidings.http.problems import answer_with_problem
from tidings.http.requests import CheckedRequest, RequestSettings
from tidings.runtime.runtime import Runtime


def build_app(runtime: Runtime) -> Litestar:
    settings = runtime.configure(RequestSettings)
    tokens = runtime.provide(Tokens(runtime.configure(AuthSettings)))
    if tokens.key_set:
        runtime.loops.append(tokens.key_set.loop)

    def provide_runtime() -> Runtime:
        return runtime

    return Litestar(
        [health.router, openapi, *runtime.service.routes],
        state=State({"runtime": runtime}),
        guards=[check_access],
        dependencies={
            "runtime": Provide(provide_runtime, sync_to_thread=False),
            "caller": Provide(provide_caller, sync_to_thread=False),
        },
        middleware=[observe],
        exception_handlers={Exception: answer_with_problem},
        request_class=CheckedRequest,
        request_max_body_size=settings.max_body_bytes,
        cors_config=CORSConfig(
            allow_origins=[origin.rstrip("/").lower() for origin in settings.cors_origins],
            allow_headers=["Authorization", "Idempotency-Key", "Last-Event-ID", "traceparent"],
            expose_headers=["Retry-After", "Location"],
        ),
        openapi_config=OpenAPIConfig(
            f"Tidings: {runtime.service.name}",
            version("tidings"),
            render_plugins=[JsonRenderPlugin()],  # Litestar's own pages load from a CDN.
        ),
        logging_config=None,
    )
