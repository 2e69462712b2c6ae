"""Download a checkpoint from the Hugging Face Hub, with retries and an error for each cause."""

import re
import textwrap
import time
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from huggingface_hub.errors import OfflineModeIsEnabled

from keras_scaled.errors import InputError
from keras_scaled.messages import warn

_FILE = "model.safetensors"
_RETRY_DELAYS_SECONDS = (1, 2, 4)
# Newer clients retry some failures themselves, which makes each attempt slow.
_RETRY_DEADLINE_SECONDS = 15
_DISK_ERROR = re.compile("No space left|quota exceeded|Read-only file system|Permission denied")


class _Diagnosis(NamedTuple):
    cause: str
    remedy: str
    is_transient: bool = False


_STATUS_DIAGNOSES: dict[int, _Diagnosis] = {
    HTTPStatus.UNAUTHORIZED: _Diagnosis(
        "so the access token is invalid or missing", "Set HF_TOKEN to a valid token"
    ),
    HTTPStatus.FORBIDDEN: _Diagnosis(
        "so access is forbidden",
        "Check that your token's permissions and any proxy allow this repository",
    ),
    HTTPStatus.NOT_FOUND: _Diagnosis(
        "so the repository, its revision or its file was not found",
        "Unset HF_ENDPOINT if it names a mirror, choose another checkpoint",
    ),
    HTTPStatus.TOO_MANY_REQUESTS: _Diagnosis(
        "so the rate limit is exceeded",
        "Wait a few minutes and try again, set HF_TOKEN for a higher limit",
        is_transient=True,
    ),
}


def download_checkpoint(repository: str, revision: str | None) -> Path:
    """Return the path of the repository's weights. A cached file needs no network call.

    Transient failures are retried with exponential backoff. Any other failure, and the last one,
    raises an `InputError` that names its cause.
    """
    cached = huggingface_hub.try_to_load_from_cache(repository, _FILE, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    delays = iter(_RETRY_DELAYS_SECONDS)
    deadline = None
    while True:
        try:
            return Path(huggingface_hub.hf_hub_download(repository, _FILE, revision=revision))
        # The client raises its HTTP library's errors too, which share no narrower base class.
        except Exception as error:
            diagnosis = _diagnose_failure(error)
            deadline = deadline or time.monotonic() + _RETRY_DEADLINE_SECONDS
            delay = next(delays, None)
            if not diagnosis.is_transient or delay is None or time.monotonic() > deadline:
                raise InputError(
                    f"{repository} is not in the cache, and cannot be downloaded: "
                    f"{diagnosis.cause}.\n{diagnosis.remedy}, or pass a copy of its {_FILE} as the "
                    "weights."
                ) from error
        warn("Downloading %s failed: %s. Retrying in %s s.", repository, diagnosis.cause, delay)
        time.sleep(delay)


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its chain of causes, since the client wraps most failures in one type."""
    while error is not None:
        yield error
        error = error.__cause__


def _diagnose_failure(error: Exception) -> _Diagnosis:
    """Return the cause of a download `error`, its remedy, and whether to retry."""
    host = huggingface_hub.constants.ENDPOINT.partition("://")[2].rpartition("@")[2]
    causes = list(_iterate_causes(error))
    for cause in causes:
        if isinstance(cause, OfflineModeIsEnabled):
            return _Diagnosis("offline mode is on", "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE")
        # Both requests and httpx attach the response to their errors.
        status = getattr(getattr(cause, "response", None), "status_code", 0)
        if status >= HTTPStatus.BAD_REQUEST:
            return _diagnose_status(status, host)
        if match := _DISK_ERROR.search(str(cause)):  # The transfer library gives only text.
            return _Diagnosis(
                f"writing to {huggingface_hub.constants.HF_HUB_CACHE} failed ({match[0]})",
                "Free disk space there or set HF_HOME to a writable directory",
            )
    detail = textwrap.shorten(f"{type(causes[-1]).__name__}: {causes[-1]}", 120)
    summary = f"the connection to {host} failed ({detail})"
    return _Diagnosis(summary, "Check the connection and any proxy", is_transient=True)


def _diagnose_status(status: int, host: str) -> _Diagnosis:
    """Return the diagnosis of an HTTP error `status` from `host`."""
    if status in _STATUS_DIAGNOSES:
        diagnosis = _STATUS_DIAGNOSES[status]
    elif status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.REQUEST_TIMEOUT:
        diagnosis = _Diagnosis("a server error", "Try again later", is_transient=True)
    else:
        diagnosis = _Diagnosis("so the request is rejected", "Check HF_ENDPOINT and HF_TOKEN")
    return diagnosis._replace(cause=f"{host} returned HTTP {status}, {diagnosis.cause}")
