"""Downloads by the real client from a mock hub on a local port."""

import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download

import keras_scaled as ks
from keras_scaled.models.weights.catalog import REVISIONS
from keras_scaled.models.weights.timm import fetch_checkpoint

REPOSITORY = "timm/resnet18.a1_in1k"
CONTENT = b"weights"
DISCONNECT = None


def reset_client():
    """Close the client's session, which caches offline mode. Its version 1 renamed the function."""
    utilities = huggingface_hub.utils
    (getattr(utilities, "close_session", None) or utilities.reset_sessions)()


@pytest.fixture
def delays(monkeypatch):
    """Record each `time.sleep`, and skip it."""
    recorded = []
    monkeypatch.setattr(time, "sleep", recorded.append)
    return recorded


@pytest.fixture
def hub(monkeypatch, tmp_path, delays):
    """Run a server that responds with each of `statuses` in order, then repeats the last one."""
    state = SimpleNamespace(statuses=[200], paths=[])

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if "/resolve/" not in self.path:
                self.send_error(404)
                return
            state.paths.append(self.path)
            status = state.statuses.pop(0) if len(state.statuses) > 1 else state.statuses[0]
            if status is DISCONNECT:
                return
            self.send_response(status)
            self.send_header("X-Repo-Commit", REVISIONS[REPOSITORY])
            self.send_header("ETag", '"abc"')
            self.send_header("Content-Length", len(CONTENT))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(CONTENT)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for module in (constants, file_download):  # Older clients keep a copy in the second.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        reset_client()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield state
        server.shutdown()
    reset_client()


def test_download_is_pinned_and_cached(hub):
    assert fetch_checkpoint(REPOSITORY).read_bytes() == CONTENT
    assert all(REVISIONS[REPOSITORY] in path for path in hub.paths)
    hub.paths.clear()
    assert fetch_checkpoint(REPOSITORY).read_bytes() == CONTENT
    assert not hub.paths


@pytest.mark.parametrize(
    ("status", "cause", "remedy", "is_retried"),
    [
        (401, "HTTP 401, so the access token", "HF_TOKEN", False),
        (403, "HTTP 403, so access is forbidden", "permissions", False),
        (404, "HTTP 404, .* not found", "HF_ENDPOINT", False),
        (429, "HTTP 429, so the rate limit", "Wait", True),
        (500, "HTTP 500, a server error", "later", True),
        (503, "HTTP 503, a server error", "later", True),
        (DISCONNECT, "the connection to 127.0.0.1", "Check the connection", True),
    ],
)
@pytest.mark.parametrize("first_statuses", [[], [200]], ids=["metadata", "content"])
def test_download_error_names_cause_and_remedy(
    hub, delays, first_statuses, status, cause, remedy, is_retried
):
    hub.statuses = [*first_statuses, status]
    with pytest.raises(ks.InputError, match=f"{cause}.*\n.*{remedy}") as raised:
        fetch_checkpoint(REPOSITORY)
    assert ("connection" in str(raised.value)) == (status is DISCONNECT)
    assert bool(delays) == is_retried
    hub.statuses = [200]
    assert fetch_checkpoint(REPOSITORY).read_bytes() == CONTENT


@pytest.mark.parametrize("statuses", [[DISCONNECT, DISCONNECT], [429], [503, 502], [200, 503]])
def test_transient_failure_is_retried(hub, statuses):
    hub.statuses = [*statuses, 200]
    assert fetch_checkpoint(REPOSITORY).read_bytes() == CONTENT


def test_offline_mode_raises_without_retry(hub, delays, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ks.InputError, match=r"offline mode is on\.\nUnset HF_HUB_OFFLINE"):
        fetch_checkpoint(REPOSITORY)
    assert not hub.paths
    assert not delays


@pytest.mark.parametrize(
    ("error", "attempt_seconds", "message", "expected_delays"),
    [
        (OSError(28, "No space left on device"), 0, "HF_HOME", []),
        (ConnectionError(), 0, "connection", [1, 2, 4]),
        (ConnectionError(), 30, "connection", [1]),
    ],
)
def test_backoff_is_bounded(monkeypatch, delays, error, attempt_seconds, message, expected_delays):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_error)
    monkeypatch.setattr(time, "monotonic", lambda: attempt_seconds * len(delays))
    with pytest.raises(ks.InputError, match=message) as raised:
        fetch_checkpoint(REPOSITORY)
    assert raised.value.__cause__ is error
    assert delays == expected_delays


def test_subprocesses_are_offline_with_empty_cache(python):
    code = """
import glob
from huggingface_hub import constants
print(constants.HF_HUB_OFFLINE, glob.glob(constants.HF_HUB_CACHE + "/*/snapshots/*/*"))
"""
    assert python(code).strip() == "True []"
