"""LLVM intrinsics for the few operations that Numba cannot express in Python."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

FLOAT = ir.FloatType()


def _create_pointer_cast(element_type: types.Type) -> Any:
    """Returns an intrinsic that casts an address to a pointer, which is indexed like an array."""
    signature = types.CPointer(element_type)(types.int64)

    def generate(context: Any, builder: Any, _: Any, arguments: list) -> object:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return intrinsic(lambda _, address: (signature, generate))


to_pointer = _create_pointer_cast(types.float32)
to_double_pointer = _create_pointer_cast(types.float64)
to_byte_pointer = _create_pointer_cast(types.uint8)
to_index_pointer = _create_pointer_cast(types.uint32)
#: A table is an array of sizes and addresses.
to_table = _create_pointer_cast(types.int64)


def _define_get_address(typing_context: object, array_type: Any, row: object) -> tuple | None:
    def generate(context: Any, builder: Any, signature: Any, arguments: list) -> object:
        array = context.make_array(array_type)(context, builder, arguments[0])
        offset = builder.mul(arguments[1], builder.extract_value(array.strides, 0))
        address = builder.add(builder.ptrtoint(array.data, offset.type), offset)
        return builder.select(cgutils.is_null(builder, array.nitems), offset.type(0), address)

    return (types.int64(array_type, types.int64), generate) if array_type.layout == "C" else None


#: In a kernel: ``get_address(array, row)`` is the address of a contiguous array's row, or 0 if the array is empty.
get_address: Any = intrinsic(_define_get_address)


def create_indirect_call(signature: Any) -> Any:
    """Returns an intrinsic that takes the address of a C function and a tuple of its arguments, and calls it."""
    is_void = signature.return_type is types.void

    def generate(context: Any, builder: Any, _: Any, arguments: list) -> object:
        values = cgutils.unpack_tuple(builder, arguments[1])
        return_type = ir.VoidType() if is_void else context.get_value_type(signature.return_type)
        function_type = ir.FunctionType(return_type, [value.type for value in values])
        result = builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), values)
        return context.get_dummy_value() if is_void else result

    call_signature = signature.return_type(types.int64, types.BaseTuple.from_types(signature.args))
    return intrinsic(lambda _, address, arguments: (call_signature, generate))


def create_stack_allocator(size: int) -> Any:
    """Returns an intrinsic that gives the address of ``size`` float32 numbers on the caller's stack."""

    def generate(context: Any, builder: Any, signature: Any, arguments: list) -> object:
        with builder.goto_entry_block():
            memory = builder.alloca(ir.ArrayType(FLOAT, size))
        memory.align = 64
        return builder.ptrtoint(memory, ir.IntType(64))

    return intrinsic(lambda typing_context: (types.int64(), generate))


def create_microkernel(height: int, width: int) -> Any:
    """Returns an intrinsic for one tile of a matrix product, whose accumulators stay in vector registers.

    It computes out[i, :width] (+)= Σₖ a[i, k] · b[k, :width], for i below ``row_count`` and k below ``depth``.
    Each matrix is an address, and strides count bytes. Rows of the tile beyond ``row_count`` repeat the last one.
    """
    vector_type = ir.VectorType(FLOAT, width)
    broadcast_mask = ir.VectorType(ir.IntType(32), width)(None)

    def generate(context: Any, builder: Any, signature: Any, arguments: list) -> None:
        operands, out, out_stride, accumulate = arguments
        a, a_row_stride, a_column_stride, b, b_stride, row_count, depth = cgutils.unpack_tuple(builder, operands)

        def get_pointer(address: ir.Value, index: ir.Value, stride: ir.Value, value_type: ir.Type) -> ir.Value:
            return builder.inttoptr(builder.add(address, builder.mul(index, stride)), value_type.as_pointer())

        last_row = builder.sub(row_count, row_count.type(1))
        indices = map(row_count.type, range(height))
        rows = [builder.select(builder.icmp_signed(">", row_count, index), index, last_row) for index in indices]
        a_rows = [builder.add(a, builder.mul(row, a_row_stride)) for row in rows]
        accumulators = [cgutils.alloca_once_value(builder, vector_type(None)) for _ in rows]
        with builder.if_then(accumulate):
            for row, accumulator in zip(rows, accumulators, strict=True):
                builder.store(builder.load(get_pointer(out, row, out_stride, vector_type), align=4), accumulator)
        with cgutils.for_range(builder, depth) as loop:
            b_row = builder.load(get_pointer(b, loop.index, b_stride, vector_type), align=4)
            for a_row, accumulator in zip(a_rows, accumulators, strict=True):
                scalar = builder.load(get_pointer(a_row, loop.index, a_column_stride, FLOAT))
                vector = builder.insert_element(vector_type(None), scalar, ir.IntType(32)(0))
                product = builder.fmul(
                    builder.shuffle_vector(vector, vector, broadcast_mask), b_row, flags=["contract"]
                )
                builder.store(builder.fadd(builder.load(accumulator), product, flags=["contract"]), accumulator)
        for row, accumulator in zip(rows, accumulators, strict=True):
            builder.store(builder.load(accumulator), get_pointer(out, row, out_stride, vector_type), align=4)

    signature = types.void(types.UniTuple(types.int64, 7), types.int64, types.int64, types.boolean)
    return intrinsic(lambda _, operands, out, out_stride, accumulate: (signature, generate))
