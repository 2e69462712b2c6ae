"""Tests of `serve`, which runs in a subprocess on the loopback address."""

import base64
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

import keras_scaled as ks
from keras_scaled.runs.predict import load_classifier
from keras_scaled.serving.app import MAX_BODY_BYTES
from keras_scaled.serving.protocol import parse_request

MODEL = "/v1/models/shapes"
PREDICT = f"{MODEL}:predict"


@pytest.fixture(scope="module")
def port(run, free_ports):
    (free_port,) = free_ports(1)
    command = [sys.executable, "-m", "keras_scaled", "serve", run.path, f"--port={free_port}"]
    with subprocess.Popen([*command, "--name=shapes"], stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any(f"http://127.0.0.1:{free_port}/" in line for line in server.stderr)
            yield free_port
        finally:
            server.send_signal(signal.SIGTERM)
        assert "Traceback" not in server.communicate(timeout=30)[1]
        assert server.returncode == 0


@pytest.fixture
def fetch_json(port):
    def send_request(path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        content = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, content, headers)
        with connection.getresponse() as response:
            result = response.status, json.load(response)
        connection.close()
        return result

    return send_request


def encode_file(file):
    return {"b64": base64.b64encode(file.read_bytes()).decode()}


def test_row_and_columnar_responses_match_savedmodel(fetch_json, run, files, images):
    served = tf.saved_model.load(str(run.path / "serving/1"))
    expected = served.signatures["serving_default"](tf.constant([x.read_bytes() for x in files]))
    encoded, responses = list(map(encode_file, files)), []
    for instances in (encoded, [{"image_bytes": x} for x in encoded]):
        rows = fetch_json(PREDICT, {"instances": instances})[1]["predictions"]
        responses.append({key: [row[key] for row in rows] for key in rows[0]})
    for inputs in (encoded, {"image_bytes": encoded}):
        _, response = fetch_json(f"{MODEL}/versions/1:predict", {"inputs": inputs})
        responses.append(response["outputs"])
    for response in responses:
        assert response.keys() == expected.keys()
        np.testing.assert_allclose(response["scores"], expected["scores"], atol=1e-5)
        assert response["label"] == [x.decode() for x in expected["label"].numpy()]
        assert response["sure"] == expected["sure"].numpy().tolist()
    for field, key in (("instances", "predictions"), ("inputs", "outputs")):
        response = fetch_json(PREDICT, {"signature_name": "pixels", field: images.tolist()})[1]
        np.testing.assert_allclose(response[key], expected["scores"], atol=1e-5)


def test_metadata_matches_savedmodel(fetch_json, run):
    assert fetch_json(MODEL)[1]["model_version_status"][0]["state"] == "AVAILABLE"
    definitions = fetch_json(f"{MODEL}/metadata")[1]["metadata"]["signature_def"]["signature_def"]
    served = tf.saved_model.load(str(run.path / "serving/1"))
    for name, signature in served.signatures.items():
        io_specs = signature.structured_input_signature[1], signature.structured_outputs
        for kind, specs in zip(("inputs", "outputs"), io_specs, strict=True):
            assert {
                key: (x["dtype"], [int(dim["size"]) for dim in x["tensor_shape"]["dim"]])
                for key, x in definitions[name][kind].items()
            } == {
                key: (f"DT_{x.dtype.name.upper().removesuffix('32')}", [n or -1 for n in x.shape])
                for key, x in specs.items()
            }


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/models/other:predict", {}, 404, "Servable not found for request: Latest(other)"),
        (f"{MODEL}/versions/2", None, 404, "Specific(shapes, 2)"),
        (f"{MODEL}:guess", {}, 400, "Malformed request"),
        (PREDICT, b"{", 400, "JSON Parse error"),
        (PREDICT, b"[" * 10**6, 400, "JSON Parse error"),
        (PREDICT, {"instances": [], "inputs": []}, 400, "only 'inputs' or 'instances'"),
        (PREDICT, {"instances": []}, 400, "at least one"),
        (PREDICT, {"instances": [{"b64": "AAAA"}]}, 400, "Image 0 cannot be read"),
        (PREDICT, {"instances": ["/photo.jpg"]}, 400, "b64"),
        (PREDICT, {"inputs": [1], "signature_name": None}, 400, "must be a string"),
        (PREDICT, {"inputs": [1], "signature_name": 0}, 400, "must be a string"),
        (PREDICT, {"instances": [{"b64": ""}, {"image_bytes": 1}]}, 400, "or none"),
        (PREDICT, {"instances": [{"image_bytes": 1}, {"b64": ""}]}, 400, "or none"),
        (PREDICT, {"inputs": {"photo": []}}, 400, "'image_bytes'"),
        (PREDICT, {"inputs": [1], "signature_name": "x"}, 400, "not found in signature"),
        (PREDICT, {"inputs": [[[1], 2]], "signature_name": "pixels"}, 400, "[16, 16, 3]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_returns_json_error(fetch_json, path, body, status, message):
    actual_status, response = fetch_json(path, body)
    assert actual_status == status and message in response["error"]


@pytest.mark.parametrize("padding", [0, 1 << 20])
@pytest.mark.parametrize("request_count", [1, 3])
def test_half_closed_client_gets_responses(port, files, padding, request_count):
    body = json.dumps({"instances": [encode_file(files[0])]}) + " " * padding
    head = f"POST {MODEL}:predict HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", port), timeout=60) as client:
        client.sendall((head + body).encode() * request_count)
        client.shutdown(socket.SHUT_WR)
        with client.makefile("rb") as stream:
            assert stream.read().count(b'{"predictions"') == request_count


@pytest.mark.parametrize(
    "element", ["x" * 50_000, "1", True, None, 10**400, float("nan"), [1], {}], ids=type
)
def test_non_numeric_pixel_is_refused_in_bounded_memory(run, element):
    image = np.zeros((16, 16, 3), int).tolist()
    image[3][4][1] = element
    body = json.dumps({"signature_name": "pixels", "instances": [image]}).encode()
    request = parse_request(body, load_classifier(run))
    tracemalloc.start()
    try:
        with pytest.raises(ks.InputError, match="finite numbers"):
            request.images[0]()
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_oversized_body_is_rejected_before_upload(fetch_json):
    for headers in ({}, {"Expect": "100-continue"}):
        assert (
            fetch_json(PREDICT, b"", **{"Content-Length": MAX_BODY_BYTES + 1}, **headers)[0] == 413
        )


def test_corrupt_image_fails_only_its_request(fetch_json, run, files):
    labels = [record["label"] for record in ks.predict(run, files)]

    def request_label(index):
        instances = [encode_file(files[index % 6]), *[{"b64": "AAAA"}] * (index % 10 == 0)]
        status, response = fetch_json(PREDICT, {"instances": instances})
        return status == 200 and response["predictions"][0]["label"]

    with ThreadPoolExecutor(8) as clients:
        actual = list(clients.map(request_label, range(200)))
    assert actual == [n % 10 != 0 and labels[n % 6] for n in range(200)]


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="It needs Chromium and its driver.")
def test_demo_page_in_browser(port, files, tmp_path):
    options = webdriver.ChromeOptions()
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
    for flag in (*flags.split(), f"user-data-dir={tmp_path / 'profile'}"):
        options.add_argument(f"--{flag}")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as browser:
        browser.get(f"http://127.0.0.1:{port}/")
        browser.find_element("css selector", "input").send_keys(str(files[2]))
        picture = WebDriverWait(browser, 120).until(lambda x: x.find_element("css selector", "img"))
        assert browser.find_element("id", "answer").text.startswith("<b>check</b>")
        assert len(browser.find_elements("css selector", "#classes tr")) == 3
        assert picture.get_property("naturalWidth") == 16
        browser.execute_script("""
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File(["text"], "a.jpg"));
            dispatchEvent(new DragEvent("drop", {dataTransfer}));
        """)
        WebDriverWait(browser, 30).until(
            lambda x: "Cannot read" in x.find_element("id", "note").text
        )
