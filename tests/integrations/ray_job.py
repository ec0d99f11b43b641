"""Runs in Ray's environment and a new network namespace: serves ray_serve_app on a local cluster,
and posts each feed in DIRECTORY/feeds.json. The responses go to DIRECTORY/responses.json.
"""

import fcntl
import json
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import psutil
import ray
from ray import serve
from ray_serve_app import build_app

HOST, PORT = "127.0.0.1", 8000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def enable_loopback():
    assert not any(s.isup for s in psutil.net_if_stats().values()), "needs a new network namespace"
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def post_feed(feed):
    connection = HTTPConnection(HOST, PORT, timeout=60)
    connection.request("POST", "/", json.dumps(feed))
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return json.load(response)


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    enable_loopback()
    ray.init(
        "local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # a detected TPU makes Ray query the metadata server
        include_dashboard=False,
        object_store_memory=80 << 20,
    )
    serve.start(http_options={"host": HOST, "port": PORT})
    serve.run(build_app({"model": f"{directory}/model.onnx", "build": f"{directory}/dist"}))
    with ThreadPoolExecutor(8) as executor:
        feeds = json.loads((directory / "feeds.json").read_text())
        responses = list(executor.map(post_feed, feeds))
    (directory / "responses.json").write_text(json.dumps(responses))
    ray.shutdown()
