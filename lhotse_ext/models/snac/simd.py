"""A vector of ``LANES`` float32 values for numba, which LLVM maps onto the host's SIMD registers.

numba's loop vectoriser will not hold a matrix product's accumulators in registers; these operations do.
``load``, ``broadcast`` and ``store`` address a C-contiguous float32 array by flat index and check no bounds.
They work only inside compiled functions.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba.extending import intrinsic, models, register_model


def _has_avx512() -> bool:
    features = getattr(numba.config, "CPU_FEATURES", None)  # Set by users who compile for another processor.
    return "+avx512f" in (binding.get_host_cpu_features().flatten() if features is None else features)


#: Six rows of accumulators then take 12 of AVX2's 16 registers, 24 of NEON's 32 or 18 of AVX-512's 32.
LANES = 48 if _has_avx512() else 16

_IR_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_IR_INT = ir.IntType(32)

# Callers leave out the first argument of an operation, which numba supplies.
_operation: Callable[[Any], Callable[..., Any]] = intrinsic


class _VectorType(numba.types.Type):
    pass


_VECTOR = _VectorType("LhotseExtVector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _IR_VECTOR)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile ``function`` on first use. It runs without the GIL and is cached on disk."""
    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # Neither the install nor the home folder is writable: compile in every process.
        return numba.njit(function, nogil=True, error_model="numpy")


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


def _repeat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(_IR_VECTOR(ir.Undefined), scalar, _IR_INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_IR_INT, LANES)(None))


def _call(builder: Any, name: str, arguments: Any) -> Any:
    signature = ir.FunctionType(_IR_VECTOR, [_IR_VECTOR] * len(arguments))
    function = numba.core.cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, arguments)


@_operation
def load(typing: Any, array: Any, index: Any) -> Any:
    """``array.flat[index : index + LANES]``."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        return builder.load(builder.bitcast(address, _IR_VECTOR.as_pointer()), align=4)

    return _VECTOR(array, numba.intp), emit


@_operation
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """``array.flat[index : index + LANES] = value``."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments)
        builder.store(arguments[2], builder.bitcast(address, _IR_VECTOR.as_pointer()), align=4)

    return numba.void(array, numba.intp, _VECTOR), emit


@_operation
def broadcast(typing: Any, array: Any, index: Any) -> Any:
    """``array.flat[index]`` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _repeat(builder, builder.load(_address(context, builder, signature, arguments)))

    return _VECTOR(array, numba.intp), emit


@_operation
def constant(typing: Any, value: Any) -> Any:
    """``value`` in every lane."""
    return _VECTOR(numba.float32), lambda _, builder, __, arguments: _repeat(builder, arguments[0])


@_operation
def add(typing: Any, a: Any, b: Any) -> Any:
    return _VECTOR(a, b), lambda _, builder, __, arguments: builder.fadd(*arguments)


@_operation
def multiply(typing: Any, a: Any, b: Any) -> Any:
    return _VECTOR(a, b), lambda _, builder, __, arguments: builder.fmul(*arguments)


@_operation
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c``, in one instruction where the processor has it."""
    return _VECTOR(a, b, c), lambda _, builder, __, arguments: _call(builder, "fmuladd", arguments)


@_operation
def fraction(typing: Any, a: Any) -> Any:
    """``a`` less its nearest integer: between -0.5 and 0.5."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fsub(arguments[0], _call(builder, "rint", arguments))

    return _VECTOR(a), emit
