"""Servers on loopback, in a thread or a subprocess."""

import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

import inlier
from inlier.service import create_app
from inlier.service.protocol import BoundedHttpProtocol

TOKEN = "a-token-for-the-tests"
EXAMPLES = Path(__file__).parents[2] / "examples"


class BaseServer:
    def create_clients(self, port, token):
        self.port = port
        self.anonymous = self.create_client()
        self.authenticated = self.create_client(Authorization=f"Bearer {token}") if token else None

    def create_client(self, **headers):
        # No TLS is used, so `verify=False` skips loading the certificates.
        return httpx.Client(
            base_url=f"http://127.0.0.1:{self.port}",
            headers=headers,
            trust_env=False,
            verify=False,
            timeout=60,
        )


class ThreadedServer(BaseServer):
    """The application under uvicorn in a thread, which avoids a process's startup time."""

    def __init__(self, model, *, throttle=True, mount_path=None, **server_options):
        listener = socket.create_server(("127.0.0.1", 0))
        app = create_app(model, token=TOKEN, throttle=throttle)
        if mount_path:
            app = Starlette(routes=[Mount(mount_path, app)])
        self._server = uvicorn.Server(
            uvicorn.Config(app, log_config=None, ws="none", http=BoundedHttpProtocol, **server_options)
        )
        self._thread = threading.Thread(target=self._server.run, args=[[listener]], daemon=True)
        self.create_clients(listener.getsockname()[1], TOKEN)
        self._thread.start()

    def stop(self):
        self.anonymous.close()
        self.authenticated.close()
        self._server.should_exit = True
        self._thread.join(60)


class SubprocessServer(BaseServer):
    """`inlier serve` in a subprocess, on a free loopback port."""

    def __init__(self, model, *options, token=TOKEN):
        environment = os.environ | {
            "PYTHONPATH": str(Path(inlier.__file__).parents[1]),
            "INLIER_TOKEN": token,
        }
        command = [sys.executable, "-m", "inlier", "serve", str(model), "--port", "0", *options]
        self.process = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        self.log = []
        port_match = None
        pending_worker_count = 2 if "--workers" in options else 1
        while not port_match or pending_worker_count:
            self.log.append(line := self.process.stderr.readline())
            assert line, self.log
            port_match = port_match or re.search(r"running on http://127.0.0.1:(\d+)", line)
            pending_worker_count -= "startup complete" in line
        self._reader = threading.Thread(target=self.log.extend, args=[self.process.stderr], daemon=True)
        self._reader.start()
        self.create_clients(int(port_match[1]), token)

    def stop(self):
        self.process.terminate()
        status = self.process.wait(60)
        self._reader.join(60)
        return status


@pytest.fixture(scope="session")
def run_server():
    @contextmanager
    def start_server(*arguments, in_thread=False, **options):
        server = (ThreadedServer if in_thread else SubprocessServer)(*arguments, **options)
        try:
            yield server
        finally:
            server.stop()

    return start_server


@pytest.fixture(scope="session")
def wait_until():
    def poll_condition(condition):
        for _ in range(1200):
            if condition():
                return True
            time.sleep(0.05)
        return False

    return poll_condition


@pytest.fixture(scope="session")
def examples_directory():
    return EXAMPLES
