"""The `inlier serve` command."""

import json
import multiprocessing
import os
import signal
import tempfile
import threading
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from inlier._io.options import TableError
from inlier.service import create_app

# A connection beyond this limit evicts an idle one, or gets 503 if none is idle.
_MAX_CONNECTIONS = 1000
_SHUTDOWN_TIMEOUT_SECONDS = 30
_SETTINGS_VARIABLE = "INLIER_SERVE_SETTINGS"


def run_serve(arguments: Namespace) -> None:
    """Serve MODEL over HTTP with Uvicorn until interrupted."""
    try:
        import uvicorn

        from inlier.service.access import is_loopback
        from inlier.service.protocol import BoundedHttpProtocol
    except ImportError as error:
        raise TableError(f"{error.name} is not installed: pip install '.[serve]' in a clone.") from None
    if arguments.token_file:
        os.environ["INLIER_TOKEN"] = Path(arguments.token_file).read_text(encoding="utf-8-sig").strip() or " "
    settings = {
        "path": arguments.model,
        "is_public": not is_loopback(arguments.host),
        "state": arguments.state,
        "throttle": arguments.throttle,
        "encoder": arguments.encoder,
        "device": arguments.device,
    }
    os.environ[_SETTINGS_VARIABLE] = json.dumps(settings)
    # Created before the workers start too, so that an invalid model fails once and compiled code is cached.
    app: Any = _create_configured_app()
    log_config = uvicorn.config.LOGGING_CONFIG
    log_config = log_config | {
        "loggers": log_config["loggers"] | {"inlier.service": log_config["loggers"]["uvicorn"]}
    }
    with tempfile.TemporaryDirectory() as metrics_directory:
        if arguments.workers > 1:
            app = f"{__name__}:create_worker_app"
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics_directory
        uvicorn.run(
            app,
            factory=arguments.workers > 1,
            host=arguments.host,
            port=arguments.port,
            workers=arguments.workers,
            log_config=log_config,
            access_log=False,  # URLs contain subject names
            proxy_headers=False,
            server_header=False,
            http=BoundedHttpProtocol,
            ws="none",
            limit_concurrency=_MAX_CONNECTIONS,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )


def _create_configured_app() -> Any:
    """Create the application from the settings in the environment."""
    app = create_app(**json.loads(os.environ[_SETTINGS_VARIABLE]))
    warnings.simplefilter("ignore", UserWarning)  # later warnings would log the callers' data
    return app


def create_worker_app() -> Any:
    """Create the application in a worker process, which shuts down when its parent exits for any reason."""
    threading.Thread(target=_terminate_after_parent, daemon=True).start()
    return _create_configured_app()


def _terminate_after_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    signal.raise_signal(signal.SIGTERM)
