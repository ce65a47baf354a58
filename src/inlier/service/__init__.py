"""Scoring and enrollment over HTTP. It requires the `serve` extra."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastapi import FastAPI


__all__ = ["create_app"]


def create_app(
    path: str | os.PathLike[str],
    *,
    token: str | None = None,
    is_public: bool = False,
    state: str | os.PathLike[str] | None = None,
    throttle: bool = True,
    encoder: str | None = None,
    device: str | None = None,
) -> FastAPI:
    """Create the ASGI application that `inlier serve` runs.

    The model is loaded and compiled before this returns, and reloaded whenever its file is replaced.

    Parameters
    ----------
    path : str or path-like
        A model file or a subject store.
    token : str, optional
        The bearer token, of 16 characters or more; by default the environment variable INLIER_TOKEN. Without
        one, only loopback requests are served, and no subject can be changed.
    is_public : bool, default=False
        Require the token for loopback requests too.
    state : str or path-like, optional
        The SQLite file in which all workers keep a monitor's streams, or the count of each subject's
        rejections. By default it is `path` with ".state" added. Other models need none.
    throttle : bool, default=True
        Delay a subject's claims after repeated rejections. Pass False where subjects are machines, whose
        consecutive anomalies must all be reported.
    encoder : str, optional
        Another location of a text or image model's encoder, with the same weights.
    device : str, optional
        The PyTorch device of that encoder; by default the model's own.

    Returns
    -------
    fastapi.FastAPI
        The application.

    Examples
    --------
    >>> import inlier
    >>> from inlier.service import create_app
    >>> inlier.save(inlier.OneClassKNN().fit([[0.0], [1.0], [2.0]]), "model.inlier")
    >>> sorted(create_app("model.inlier").openapi()["paths"])
    ['/health', '/metrics', '/model', '/predict']
    """
    from inlier.service.app import build_app

    token = token or os.environ.get("INLIER_TOKEN") or None
    return build_app(os.fspath(path), token, is_public, state, throttle, encoder, device)
