"""What the kernel needs of the processor and Numba lacks, through Numba's extension interface."""

import operator
import platform
import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_BYTE, _INT, _WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_intrinsic: Any = intrinsic  # Callers pass no typing context, which a type checker cannot know.
_FLUSH = 0x8040  # The bits of x86's MXCSR register that flush denormal results and operands.


class Pointer(types.Type):
    """An array without bounds. Those of different slots never overlap.

    The compiler is told so, and then it vectorises loops and keeps sums in registers.
    """

    def __init__(self, dtype: Any, slot: int) -> None:
        self.dtype, self.slot = dtype, slot
        super().__init__(f"Pointer({dtype}, {slot})")


SPARE = 1024
FRAME = Pointer(types.int64, -1)
STAGE = types.void(FRAME, types.int64, types.int64, types.int64)
"""Each compiled function takes a frame, a step's number, its thread's number and their count."""

give_way: Any = types.ExternalFunction(
    "SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32()
)


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Pointer) -> None:
        super().__init__(manager, kind, manager[kind.dtype].get_data_type().as_pointer())


@type_callable(operator.getitem)
def _type_read(_: Any) -> Any:
    return lambda array, index: array.dtype if isinstance(array, Pointer) else None


@type_callable(operator.setitem)
def _type_write(_: Any) -> Any:
    return lambda array, index, value: types.none if isinstance(array, Pointer) else None


@lower_builtin(operator.getitem, Pointer, types.Integer)
def _read(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    model = context.data_model_manager[signature.args[0].dtype]
    value = builder.load(_entry(context, builder, signature, args))
    return model.from_data(builder, _tagged(builder, value, signature.args[0]))


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Any)
def _write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array, _, given = signature.args
    value = context.cast(builder, args[2], given, array.dtype)
    value = context.data_model_manager[array.dtype].as_data(builder, value)
    _tagged(builder, builder.store(value, _entry(context, builder, signature, args)), array)
    return context.get_dummy_value()


def _entry(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    index = context.cast(builder, args[1], signature.args[1], types.int64)
    return builder.gep(args[0], [index])


def _tagged(builder: Any, access: Any, array: Pointer) -> Any:
    node, zero = builder.module.add_metadata, _WORD(0)
    kind = node([f"slot {array.slot}", node(["pcdyn"]), zero])
    access.set_metadata("tbaa", node([kind, kind, zero]))
    return access


def _llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [x.type for x in args])
    return builder.call(
        builder.module.globals.get(name) or ir.Function(builder.module, kind, name), args
    )


@_intrinsic(prefer_literal=True)
def array(_: Any, frame: Any, slot: Any, dtype: Any) -> Any:
    """The array whose address is in a slot of the frame. Slots given by name count as one."""
    number = slot.literal_value if isinstance(slot, types.IntegerLiteral) else 0

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(
            _read(context, builder, signature, args), context.get_value_type(signature.return_type)
        )

    return Pointer(dtype.instance_type, number)(frame, slot, dtype), emit


@_intrinsic(prefer_literal=True)
def spare(_: Any, number: Any) -> Any:
    """`SPARE` integers on the thread's stack. Give each such array another number."""
    kind = Pointer(types.int32, -2 - number.literal_value)
    return kind(number), lambda _, builder, __, args: builder.alloca(_INT, SPARE)


@_intrinsic
def frame_at(_: Any, address: Any) -> Any:
    """The frame at an address."""
    return FRAME(types.int64), lambda _, builder, __, args: builder.inttoptr(
        args[0], _WORD.as_pointer()
    )


@_intrinsic
def call(_: Any, address: Any, frame: Any, step: Any, thread: Any, threads: Any) -> Any:
    """Call the stage at an address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [x.type for x in args[1:]])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])
        return context.get_dummy_value()

    return types.void(types.int64, *STAGE.args), emit


@_intrinsic
def select(_: Any, condition: Any, yes: Any, no: Any) -> Any:
    """One of two values of the same type, without a branch."""
    return yes(condition, yes, no), lambda _, builder, __, args: builder.select(*args)


@_intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring an entry into the cache. It need not exist."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        entry = builder.bitcast(_entry(context, builder, signature, args), _BYTE.as_pointer())
        _llvm(builder, "llvm.prefetch.p0", ir.VoidType(), entry, _INT(0), _INT(3), _INT(1))
        return context.get_dummy_value()

    return types.void(array, index), emit


@_intrinsic
def bits(_: Any, flags: Any, first: Any) -> Any:
    """A bit for each of 64 flags."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(_BYTE, 64)
        values = builder.load(
            builder.bitcast(_entry(context, builder, signature, args), kind.as_pointer()), align=1
        )
        return builder.bitcast(builder.icmp_unsigned("!=", values, kind(None)), _WORD)

    return types.int64(flags, first), emit


@_intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """The place of the lowest bit that is set."""
    return word(word), lambda _, builder, __, args: builder.cttz(args[0], ir.IntType(1)(1))


@_intrinsic
def atomic_increment(_: Any, counter: Any, index: Any) -> Any:
    """Add 1, after all of this thread's earlier writes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.atomic_rmw("add", _entry(context, builder, signature, args), _WORD(1), "release")
        return context.get_dummy_value()

    return types.void(counter, index), emit


@_intrinsic
def atomic_read(_: Any, counter: Any, index: Any) -> Any:
    """Read a counter, before any of this thread's later reads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        entry = _entry(context, builder, signature, args)
        return builder.load_atomic(entry, "acquire", 8)

    return types.int64(counter, index), emit


@_intrinsic
def flush_denormals(_: Any, wanted: Any) -> Any:
    """Set whether denormal numbers, which x86 is slow on, count as 0. Gives the last setting."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if platform.machine().lower() not in ("x86_64", "amd64"):
            return args[0]
        _llvm(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), copy := builder.alloca(_INT))
        old = builder.load(copy)
        flush = builder.select(args[0], _INT(_FLUSH), _INT(0))
        builder.store(builder.or_(builder.and_(old, _INT(~_FLUSH)), flush), copy)
        _llvm(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), copy)
        return builder.icmp_unsigned("!=", builder.and_(old, _INT(_FLUSH)), _INT(0))

    return types.boolean(types.boolean), emit
