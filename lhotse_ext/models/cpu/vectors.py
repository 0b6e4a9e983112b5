"""A vector of ``LANES`` float32 values for numba, held in the host's SIMD registers.

numba's loop vectoriser will not keep a matrix product's sums in registers; these operations do. They work only
inside compiled functions. ``+ - * /`` act lane by lane, and a float stands for itself in every lane. ``load``,
``store`` and ``element`` address a C-contiguous float32 array by flat index and check no bounds.

A lane can also hold the bits of an int32, or of a pair of int16 values, which an int32 array stores. Only
``load``, ``store`` and the operations at the end of this file, which need AVX2, make sense of those.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.typeconv import Conversion
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model, type_callable


def has_feature(name: str) -> bool:
    """Whether kernels are compiled for a processor with ``name``, such as ``"avx2"``."""
    features = getattr(numba.config, "CPU_FEATURES", None)  # Set by users who compile for another processor.
    return f"+{name}" in (get_host_cpu_features() if features is None else features).split(",")


# A vector is a row of parts of 16 lanes. As one LLVM vector of 48 it would be taken apart into scalars.
_PARTS = 3 if has_feature("avx512f") else 1
_PART = ir.VectorType(ir.FloatType(), 16)
_INTEGERS = ir.VectorType(ir.IntType(32), 16)
_WHOLE = ir.ArrayType(_PART, _PARTS)

LANES = 16 * _PARTS

# Declares an operation. Callers leave out its first argument, which numba supplies.
_operation: Callable[[Any], Callable[..., Any]] = intrinsic


class _VectorType(numba.types.Type):
    def can_convert_from(self, typing: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, numba.types.Float) else None


_VECTOR = _VectorType("LhotseExtVector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _WHOLE)


def _join(builder: Any, parts: Sequence[Any]) -> Any:
    return cgutils.pack_array(builder, parts)


def _split(builder: Any, vector: Any) -> list[Any]:
    return cgutils.unpack_tuple(builder, vector, _PARTS)


@lower_cast(numba.types.Float, _VectorType)
def _repeat(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    scalar = context.cast(builder, value, source, numba.float32)
    first = builder.insert_element(_PART(ir.Undefined), scalar, ir.IntType(32)(0))
    return _join(builder, [builder.shuffle_vector(first, first, _INTEGERS(None))] * _PARTS)


def _by_part(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Turn ``emit(builder, *parts)``, which writes the code for one part, into a generator for whole vectors."""

    def whole(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = zip(*(_split(builder, vector) for vector in arguments), strict=True)
        return _join(builder, [emit(builder, *parts) for parts in operands])

    return whole


def _llvm(name: str, builder: Any, *parts: Any) -> Any:
    signature = ir.FunctionType(_PART, [_PART] * len(parts))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v16f32"), parts)


def _addresses(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Where each part lies, for arguments that begin with an array and an index."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    first = builder.bitcast(builder.gep(array.data, [arguments[1]]), _PART.as_pointer())
    return [cgutils.gep(builder, first, part) for part in range(_PARTS)]


def _element(context: Any, builder: Any, *call: Any) -> Any:
    address = builder.bitcast(_addresses(context, builder, *call)[0], ir.FloatType().as_pointer())
    return _repeat(context, builder, numba.float32, _VECTOR, builder.load(address))


def _define(function: Any, emit: Callable[..., Any]) -> None:
    signature = _VECTOR(_VECTOR, _VECTOR)
    type_callable(function)(lambda context: lambda a, b: signature if _VECTOR in (a, b) else None)
    lower_builtin(function, _VECTOR, _VECTOR)(_by_part(emit))


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)


@_operation
def load(typing: Any, array: Any, index: Any) -> Any:
    """``array.flat[index : index + LANES]``."""

    def emit(context: Any, builder: Any, *call: Any) -> Any:
        return _join(builder, [builder.load(address, align=4) for address in _addresses(context, builder, *call)])

    return _VECTOR(array, numba.intp), emit


@_operation
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """``array.flat[index : index + LANES] = value``."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        addresses = _addresses(context, builder, signature, arguments)
        for part, address in zip(_split(builder, arguments[2]), addresses, strict=True):
            builder.store(part, address, align=4)

    return numba.void(array, numba.intp, _VECTOR), emit


@_operation
def element(typing: Any, array: Any, index: Any) -> Any:
    """``array.flat[index]`` in every lane."""
    return _VECTOR(array, numba.intp), _element


@_operation
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Ask for ``array.flat[index]`` to be brought into the second-level cache. Any index is safe."""

    def emit(context: Any, builder: Any, *call: Any) -> None:
        address, integer = builder.bitcast(_addresses(context, builder, *call)[0], cgutils.voidptr_t), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [address.type, integer, integer, integer])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [address, integer(0), integer(2), integer(1)])

    return numba.void(array, numba.intp), emit


@_operation
def constant(typing: Any, value: Any) -> Any:
    """``value`` in every lane."""
    return _VECTOR(_VECTOR), lambda context, builder, signature, arguments: arguments[0]


@_operation
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c``, in one instruction where the processor has it."""
    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), _by_part(partial(_llvm, "fmuladd"))


@_operation
def nearest_integer(typing: Any, a: Any) -> Any:
    return _VECTOR(_VECTOR), _by_part(partial(_llvm, "rint"))


@_operation
def square_root(typing: Any, a: Any) -> Any:
    return _VECTOR(_VECTOR), _by_part(partial(_llvm, "sqrt"))


@_operation
def magnitude(typing: Any, a: Any) -> Any:
    return _VECTOR(_VECTOR), _by_part(partial(_llvm, "fabs"))


@_operation
def at_least(typing: Any, a: Any, b: Any) -> Any:
    """The larger of ``a`` and ``b`` in each lane. A NaN in ``a`` is kept."""
    return _VECTOR(_VECTOR, _VECTOR), _by_part(
        lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a)
    )


@_operation
def low_bits_as_exponent(typing: Any, a: Any) -> Any:
    """The float whose sign and exponent are the lowest nine bits of ``a``, and whose mantissa is zero."""

    def emit(builder: Any, part: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(part, _INTEGERS), _INTEGERS([23] * 16)), _PART)

    return _VECTOR(_VECTOR), _by_part(emit)


@_operation
def add_product(typing: Any, array: Any, index: Any, vector: Any, total: Any) -> Any:
    """``total + array.flat[index] * vector``. Two pairs, as from an int32 array, give the sum of two products."""
    by_part = _by_part(_add_pair_products if array.dtype == numba.int32 else partial(_llvm, "fmuladd"))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return by_part(context, builder, signature, [_element(context, builder, signature, arguments), *arguments[2:]])

    return _VECTOR(array, numba.intp, _VECTOR, _VECTOR), emit


@_operation
def round_to_pair(typing: Any, a: Any, b: Any) -> Any:
    """The nearest int16 to ``a`` and to ``b``, which must be within its range. A NaN gives 0."""

    def emit(builder: Any, *parts: Any) -> Any:
        # A NaN is converted to -2^31, whose low half is 0.
        low, high = (_instruction(builder, "vcvtps2dq $1, $0", "=v,v", part) for part in parts)
        pair = builder.or_(builder.and_(low, _INTEGERS([0xFFFF] * 16)), builder.shl(high, _INTEGERS([16] * 16)))
        return builder.bitcast(pair, _PART)

    return _VECTOR(_VECTOR, _VECTOR), _by_part(emit)


@_operation
def from_int32(typing: Any, a: Any) -> Any:
    """The nearest float to each lane's integer."""
    return _VECTOR(_VECTOR), _by_part(lambda builder, part: builder.sitofp(builder.bitcast(part, _INTEGERS), _PART))


def _add_pair_products(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """One instruction with VNNI and two without, which give the same integers."""
    if has_feature("avx512vnni") or has_feature("avxvnni"):
        encoding = "" if has_feature("avx512vnni") else "{vex} "
        total = _instruction(builder, encoding + "vpdpwssd $2, $1, $0", "=v,v,v,0", a, b, total)
    else:
        products = _instruction(builder, "vpmaddwd $2, $1, $0", "=v,v,v", a, b)
        total = builder.add(products, builder.bitcast(total, _INTEGERS))
    return builder.bitcast(total, _PART)


def _instruction(builder: Any, text: str, operands: str, *parts: Any) -> Any:
    """The integers that an x86 instruction makes of ``parts``: at once with AVX-512, and otherwise half by half."""
    binding.initialize_native_asmparser()

    def lanes(first: int, count: int) -> Any:
        return ir.VectorType(ir.IntType(32), count)(list(range(first, first + count)))

    def run(*registers: Any) -> Any:
        kind = registers[0].type
        return builder.asm(ir.FunctionType(kind, [kind] * len(registers)), text, operands, registers, False)

    integers = [builder.bitcast(part, _INTEGERS) for part in parts]
    if has_feature("avx512bw"):
        return run(*integers)
    low, high = (run(*(builder.shuffle_vector(each, each, lanes(first, 8)) for each in integers)) for first in (0, 8))
    return builder.shuffle_vector(low, high, lanes(0, 16))
