"""The aiohttp application and request handlers behind `keras-scaled serve`."""

import asyncio
import gc
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import Any

import numpy as np
from aiohttp import web

from keras_scaled.data.decode.pixels import read_image
from keras_scaled.errors import InputError
from keras_scaled.messages import print_status
from keras_scaled.runs.predict import Classifier
from keras_scaled.serving import protocol

MAX_BODY_BYTES = 64 << 20
_INLINE_BYTES = 1 << 19  # A larger body is parsed on a thread, to not block the event loop.
_SHUTDOWN_TIMEOUT = 10
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src data:; connect-src 'self'; frame-ancestors 'none'"
)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def serve(model: Classifier, name: str, host: str, port: int) -> None:
    """Serve `model` until SIGINT or SIGTERM, then finish the requests in flight."""

    def print_address(_: str) -> None:
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        print_status(f"Serving {address}/v1/models/{name}:predict. Try a photo at {address}/")

    # The CLI raises the GC thresholds, which would retain the bodies of failed requests.
    gc.freeze()
    gc.set_threshold(2000, 1, 1)
    options: dict[str, Any] = {"access_log": None, "shutdown_timeout": _SHUTDOWN_TIMEOUT}
    try:
        web.run_app(create_app(model, name), host=host, port=port, print=print_address, **options)
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"Cannot listen on {host}:{port} ({cause}). Try another --port.") from None


def create_app(model: Classifier, name: str) -> web.Application:
    """Create the application: TensorFlow Serving's REST routes for `name`, and a demo page."""
    warmup_outputs = model.submit(np.zeros((3, 5, 3), np.uint8).view).result()
    metadata = protocol.build_metadata(name, model, "sure" in warmup_outputs)
    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    executor = ThreadPoolExecutor(1)

    def check_servable(request: web.Request) -> None:
        route = request.match_info
        model_name, version = route["name"], route.get("version")
        if model_name != name or version not in (None, protocol.VERSION) or "label" in route:
            servable = f"Specific({model_name}, {version})" if version else f"Latest({model_name})"
            raise web.HTTPNotFound(text=f"Servable not found for request: {servable}")

    def create_static_handler(content: object) -> Handler:
        async def handle_request(request: web.Request) -> web.Response:
            check_servable(request)
            return web.json_response(content)

        return handle_request

    async def handle_predict(request: web.Request) -> web.Response:
        check_servable(request)
        if len(body := await request.read()) < _INLINE_BYTES:
            parsed = protocol.parse_request(body, model)
        else:
            parsed = await asyncio.to_thread(protocol.parse_request, body, model)
        futures = [asyncio.wrap_future(model.batcher.submit(image)) for image in parsed.images]
        outputs = await asyncio.gather(*futures, return_exceptions=True)
        for error in (x for x in outputs if isinstance(x, BaseException)):
            raise error
        return web.json_response(
            protocol.build_response(parsed, [x.result() for x in futures], model)
        )

    async def handle_classes(request: web.Request) -> web.Response:
        body, pixel_ranges = await request.read(), model.data_config.levels
        outputs = await asyncio.wrap_future(model.submit(lambda: read_image(body, pixel_ranges)))
        return web.json_response(model.make_prediction(None, outputs, top=5))

    async def handle_maps(request: web.Request) -> web.Response:
        future = executor.submit(_render_maps, model, await request.read())
        return web.json_response(await asyncio.wrap_future(future))

    async def handle_index(_: web.Request) -> web.Response:
        headers = {"Content-Security-Policy": _CONTENT_SECURITY_POLICY}
        return web.Response(text=page, content_type="text/html", headers=headers)

    async def handle_unknown(request: web.Request) -> web.Response:
        raise InputError(f"Malformed request: {request.method} {request.path[:200]}")

    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_convert_errors, _defer_eof])
    app.router.add_get("/", handle_index)
    app.add_routes([web.post("/classes", handle_classes), web.post("/maps", handle_maps)])
    for suffix in ("", r"/versions/{version:\d+}", "/labels/{label:[^/:]+}"):
        path = "/v1/models/{name:[^/:]+}" + suffix
        app.router.add_get(path, create_static_handler(protocol.STATUS))
        app.router.add_get(f"{path}/metadata", create_static_handler(metadata))
        app.router.add_post(f"{path}:predict", handle_predict, expect_handler=_handle_expect)
    app.router.add_route("*", "/{rest:.*}", handle_unknown)
    return app


def _render_maps(model: Classifier, content: bytes) -> list[dict[str, str]]:
    """Return captioned activation maps. TensorFlow is imported lazily, since only this needs it."""
    photo = read_image(content, model.data_config.levels)
    from keras_scaled.report.html import encode_image_uri
    from keras_scaled.report.overlay import convert_to_rgb
    from keras_scaled.runs.explain import explain_image

    panels = explain_image(model, photo)[1]
    return [
        {"caption": text, "picture": encode_image_uri(convert_to_rgb(x), "jpeg")}
        for text, x in panels
    ]


def _create_error(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)


def _reject_too_large() -> web.Response:
    response = _create_error(413, f"The request is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
    response.force_close()
    return response


async def _handle_expect(request: web.Request) -> web.Response | None:
    """Handle `Expect: 100-continue`, rejecting an oversized body before it is sent."""
    if (request.content_length or 0) > MAX_BODY_BYTES:
        return _reject_too_large()
    await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    return None


@web.middleware
async def _defer_eof(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Stop reading the socket between the end of a request and its response.

    aiohttp closes a connection at EOF, which would drop the response to a half-closed client.
    """
    await request.read()
    if (transport := request.transport) is None:
        raise ConnectionResetError
    transport.pause_reading()
    try:
        return await handler(request)
    finally:
        transport.resume_reading()


@web.middleware
async def _convert_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Enforce the body size limit, and convert exceptions to JSON error responses."""
    if (request.content_length or 0) > MAX_BODY_BYTES:
        return _reject_too_large()
    try:
        return await handler(request)
    except InputError as error:
        return _create_error(400, str(error))
    except web.HTTPRequestEntityTooLarge:  # A chunked body has no Content-Length.
        return _reject_too_large()
    except web.HTTPException as error:
        return _create_error(error.status, error.text or error.reason)
    except (ConnectionError, web.RequestPayloadError):
        return _create_error(400, "The request's body is truncated or corrupt.")
