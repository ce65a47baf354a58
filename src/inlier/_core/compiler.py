"""Numba compilation decorators, with a pipeline that optimizes each loop once.

By default Numba optimizes every callee and emits its machine code, and then repeats both in each caller.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite.binding import (
    create_new_module_pass_manager,
    create_pass_builder,
    create_pipeline_tuning_options,
)
from numba import njit
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

from inlier._core.compile_cache import FunctionCache, select_target
from inlier._utils.typing import Array

select_target()

# Numba specializes a callee for each literal argument; `as_intp(0)` is typed as a plain integer.
as_intp: Callable[[int], int] = np.intp  # type: ignore[assignment]


class _EntryLibrary(JITCodeLibrary):  # type: ignore[misc]
    """The code of a function that Python calls, which is optimized after its callees are linked."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        passes = create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_refprune_pass()
        passes.run(module, self._codegen._pass_builder())
        for function in module.functions:
            if function.name.startswith("_ZN7cpython"):  # argument unboxing runs once per call
                function.add_function_attribute("noinline")
                function.add_function_attribute("optnone")

    def _optimize_final_module(self) -> None:
        options = create_pipeline_tuning_options(speed_level=3)
        options.slp_vectorization = False
        # The hot loops are blocked by hand. Unrolling them spills registers, and doubles the code to compile.
        options.loop_unrolling = False
        builder = create_pass_builder(self._codegen._tm, options)
        passes = builder.getModulePassManager()
        passes.add_refprune_pass()
        passes.run(self._final_module, builder)


class _InlineLibrary(_EntryLibrary):
    """The code of a function that is only linked into its callers, so it needs no machine code."""

    @property
    def codegen(self) -> Any:
        return self

    def set_env(self, *_: Any) -> None:
        pass

    def get_pointer_to_function(self, _: str) -> int:
        self._ensure_finalized()
        return 0

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Pipeline(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        codegen = self.state.targetctx.codegen()
        if not self.state.flags.no_cpython_wrapper:
            self.state.library = _EntryLibrary(codegen, function.__qualname__)
            self.state.library.enable_object_caching()
        # This also covers Numba's implementations of `max`, `np.empty` and so on. Its compiler lock is held.
        previous_class = codegen._library_class
        codegen._library_class = _InlineLibrary
        try:
            return super().compile_extra(function)
        finally:
            codegen._library_class = previous_class


_COMMON_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "pipeline_class": _Pipeline}


def jit_cached[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function called from Python: lazily, without the GIL, and cached on disk if possible."""
    dispatcher = njit(nogil=True, **_COMMON_OPTIONS)(function)
    dispatcher._cache = FunctionCache(function)
    return cast(Function, dispatcher)


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function inlined into other loops. Reference counting is disabled, so it cannot allocate."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "_nrt": False}
    return cast(Function, njit(**options, **_COMMON_OPTIONS)(function))


def as_readonly(array: Any, dtype: Any = np.float64) -> Array:
    """Return a contiguous read-only view, so that all callers share one compiled specialization."""
    view = np.ascontiguousarray(array, dtype).view()
    view.setflags(write=False)
    return view
