"""A weighted sum over a small block of a mesh, in SIMD instructions.

Numba reads a stencil with scalar loads, or with gathers, which are slower still. Here each contiguous row along the
last axis is one vector load.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_FAST_MATH_FLAGS = ("fast",)


@intrinsic
def contract_stencil(
    _: Any, flat: Any, offset_index: Any, u_stride: Any, v_stride: Any, u: Any, v: Any, w: Any
) -> tuple[Any, Callable]:
    """Return Σ u[i] v[j] w[k] flat[offset_index + i u_stride + j v_stride + k], with no bounds check.

    Args:
        _: Numba's typing context, which callers do not pass.
        flat: A one-dimensional float32 array.
        offset_index: Index of the block's first element.
        u_stride: Stride of the first axis, in elements.
        v_stride: Stride of the second axis, in elements.
        u: Tuple of float32 weights along the first axis.
        v: Tuple of float32 weights along the second axis.
        w: Tuple of float32 weights along the contiguous axis.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, start, u_stride, v_stride, *tuples = arguments
        u, v, w = ([builder.extract_value(t, n) for n in range(t.type.count)] for t in tuples)
        data = context.make_array(signature.args[0])(context, builder, array).data
        vector, lanes = ir.VectorType(ir.FloatType(), len(w)), [ir.IntType(32)(n) for n in range(len(w))]

        def pack_vector(numbers: list[Any]) -> Any:
            packed = ir.Constant(vector, None)
            for number, lane in zip(numbers, lanes, strict=True):
                packed = builder.insert_element(packed, number, lane)
            return packed

        def sum_terms(terms: list[Any]) -> Any:
            return reduce(lambda a, b: builder.fadd(a, b, flags=_FAST_MATH_FLAGS), terms)

        def compute_dot(rows: list[Any], weights: list[Any]) -> Any:
            pairs = zip(rows, weights, strict=True)
            return sum_terms(
                [builder.fmul(row, pack_vector([weight] * len(w)), flags=_FAST_MATH_FLAGS) for row, weight in pairs]
            )

        def load_row(i: int, j: int) -> Any:
            offset = builder.add(builder.mul(u_stride, u_stride.type(i)), builder.mul(v_stride, v_stride.type(j)))
            address = builder.gep(data, [builder.add(start, offset)])
            return builder.load(builder.bitcast(address, vector.as_pointer()), align=4)

        row = compute_dot([compute_dot([load_row(i, j) for i in range(len(u))], u) for j in range(len(v))], v)
        products = builder.fmul(row, pack_vector(w), flags=_FAST_MATH_FLAGS)
        return sum_terms([builder.extract_element(products, lane) for lane in lanes])

    return types.float32(flat, offset_index, u_stride, v_stride, u, v, w), generate_code
