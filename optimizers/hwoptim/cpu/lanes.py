"""An explicit SIMD value for Numba.

Numba has no 16-bit floats, and whether its auto-vectoriser fires depends on alias checks and
cost models. An update rule written on `Lanes` is vector code on every CPU: LLVM only has to
split the lanes over the registers that the CPU has.
"""

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from hwoptim.cpu.callbacks import emitter

# 32 lanes of float64 overflow AVX2's registers, which costs 8% on a Zen 3.
WIDTHS = {"float32": 32, "float64": 16}
WIDTH = WIDTHS["float32"]
INT32 = ir.IntType(32)


class Lanes(types.Type):
    """A vector of float32 or float64."""

    def __init__(self, precision: str) -> None:
        self.element = getattr(types, precision)
        self.width = WIDTHS[precision]
        scalar = ir.DoubleType() if precision == "float64" else ir.FloatType()
        self.vector = ir.VectorType(scalar, self.width)
        super().__init__(name=f"Lanes({precision})")


@register_model(Lanes)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.vector)


def pick(builder: IRBuilder, left: Value, right: Value, order: Iterable[int]) -> Value:
    lanes = list(order)
    return builder.shuffle_vector(left, right, ir.VectorType(INT32, len(lanes))(lanes))


def broadcast(builder: IRBuilder, scalar: Value, width: int) -> Value:
    vector = ir.VectorType(scalar.type, width)
    first = builder.insert_element(vector(ir.Undefined), scalar, INT32(0))
    return pick(builder, first, first, [0] * width)


def _lanes_among(operands: tuple[Any, ...]) -> Any:
    return next((operand for operand in operands if isinstance(operand, Lanes)), None)


def _lanewise(operands: tuple[Any, ...], operation: Callable[..., Value]) -> Any:
    """Type and emit an operation on lanes. Scalars are rounded to the lanes' precision."""
    lanes = _lanes_among(operands)

    def emit(context: Any, builder: IRBuilder, _signature: Any, args: Any) -> Value:
        def as_lanes(value: Value, kind: Any) -> Value:
            if isinstance(kind, Lanes):
                return value
            return broadcast(
                builder, context.cast(builder, value, kind, lanes.element), lanes.width
            )

        return operation(builder, *map(as_lanes, args, operands))

    return lanes(*operands), emit


def llvm_function(name: str) -> Callable[..., Value]:
    def call(builder: IRBuilder, *values: Value) -> Value:
        vector = values[0].type
        function = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(vector, [vector] * len(values)),
            f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}",
        )
        return builder.call(function, values)

    return call


@intrinsic
def sqrt(_typing: Any, value: Any) -> Any:
    return _lanewise((value,), llvm_function("sqrt"))


@intrinsic
def multiply_add(_typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, with one rounding where the CPU has FMA."""
    return _lanewise((left, right, addend), llvm_function("fmuladd"))


@intrinsic
def maximum(_typing: Any, left: Any, right: Any) -> Any:
    """The larger value, or NaN if either is NaN, as in torch."""
    return _lanewise((left, right), llvm_function("maximum"))


@intrinsic
def sign(_typing: Any, value: Any) -> Any:
    """1 or -1; and 0 for zero and for NaN, as in torch."""

    def emit(builder: IRBuilder, lanes: Value) -> Value:
        zero, one = (lanes.type([number] * lanes.type.count) for number in (0.0, 1.0))
        signed = llvm_function("copysign")(builder, one, lanes)
        return builder.select(builder.fcmp_ordered("!=", lanes, zero), signed, zero)

    return _lanewise((value,), emit)


@intrinsic
def where_equal(_typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Choose lane by lane. A NaN equals nothing."""

    def emit(builder: IRBuilder, *lanes: Value) -> Value:
        return builder.select(builder.fcmp_ordered("==", *lanes[:2]), *lanes[2:])

    return _lanewise((left, right, then, otherwise), emit)


@emitter(types.float64)
def sum_of(builder: IRBuilder, lanes: Value) -> Value:
    values = (builder.extract_element(lanes, INT32(lane)) for lane in range(lanes.type.count))
    return reduce(builder.fadd, (builder.fpext(value, ir.DoubleType()) for value in values))


def _define_operator(python_operator: Any, instruction: Callable[..., Value]) -> None:
    """Emit it in place. An overload would compile a function for each pair of types."""

    @type_callable(python_operator)
    def _result(_typing: Any) -> Callable[[Any, Any], Lanes | None]:
        return lambda left, right: _lanes_among((left, right))

    def emit(context: Any, builder: IRBuilder, signature: Any, args: Any) -> Value:
        return _lanewise(signature.args, instruction)[1](context, builder, signature, args)

    for operands in (Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes):
        lower_builtin(python_operator, *operands)(emit)


_define_operator(operator.add, IRBuilder.fadd)
_define_operator(operator.sub, IRBuilder.fsub)
_define_operator(operator.mul, IRBuilder.fmul)
_define_operator(operator.truediv, IRBuilder.fdiv)
