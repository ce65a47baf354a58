"""`set_output`: returns contributions and result tables as data frames, through Narwhals."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, cast

import narwhals.stable.v2 as nw
import numpy as np

from inlier._data.frames import is_frame
from inlier._data.validation import check_option

_CONTAINERS = ("default", "input", "pandas", "polars", "pyarrow")
_CONFIG_ATTRIBUTE = "_sklearn_output_config"  # which `sklearn.base.clone` copies
_IS_NESTED_CALL = ContextVar("is_nested_call", default=False)


class FrameOutputMixin:
    """Gives an estimator `set_output`, which its methods with `support_frame_output` follow."""

    def set_output(self, *, transform: str | None = None) -> Self:
        """Set the container of `explain` and of result tables. A pandas result keeps a pandas input's index.

        The setting is cloned and pickled, but is not part of a model file.

        Parameters
        ----------
        transform : {"default", "input", "pandas", "polars", "pyarrow"} or None, default=None
            "input" returns the kind of data frame that was passed in, and the default for any other input.
            A library's name returns its data frames. None changes nothing.

        Returns
        -------
        self
            This object.
        """
        if transform is not None:
            check_option("transform", transform, _CONTAINERS)
            vars(self)[_CONFIG_ATTRIBUTE] = {"transform": transform}
        return self


@contextmanager
def suspend_frame_output() -> Iterator[None]:
    """Ignore `set_output` within the block, for code that reads the results of a user's estimator."""
    token = _IS_NESTED_CALL.set(True)
    try:
        yield
    finally:
        _IS_NESTED_CALL.reset(token)


def support_frame_output[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate a method of X that returns a matrix of contributions, or a dict or dataclass of columns."""
    input_name = inspect.unwrap(method).__code__.co_varnames[1]

    @functools.wraps(method)
    def call_method(self: Any, *arguments: Any, **options: Any) -> Any:
        container = vars(self).get(_CONFIG_ATTRIBUTE, {}).get("transform", "default")
        is_nested = _IS_NESTED_CALL.get()
        with suspend_frame_output():
            result = method(self, *arguments, **options)
        if container == "default" or is_nested:
            return result
        X = arguments[0] if arguments else options[input_name]
        if container == "input" and not is_frame(X):
            return result
        return _build_frame(_get_result_columns(self, result), X, container)

    return cast("Method", call_method)


def _get_result_columns(owner: Any, result: Any) -> Mapping[str, Any]:
    """Name a matrix's columns after the features of `owner`, or "x0", "x1" and so on if they differ."""
    if not isinstance(result, np.ndarray):
        return result if isinstance(result, Mapping) else vars(result)
    names = getattr(owner, "feature_names_in_", None)
    if names is None or len(names) != result.shape[1]:
        names = [f"x{index}" for index in range(result.shape[1])]
    return dict(zip(names, result.T, strict=True))


def _build_frame(columns: Mapping[str, Any], X: Any, container: str) -> Any:
    backend: Any = nw.from_native(X).implementation if container == "input" else container
    # Polars would keep an object array's strings as Python objects.
    values = {name: cells.tolist() if cells.dtype == object else cells for name, cells in columns.items()}
    frame = nw.from_dict(values, backend=backend).to_native()
    if nw.dependencies.is_pandas_like_dataframe(frame) and nw.dependencies.is_pandas_like_dataframe(X):
        frame.index = X.index
    return frame
