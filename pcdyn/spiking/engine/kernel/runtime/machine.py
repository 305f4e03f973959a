"""What the kernel needs of the processor and Numba lacks, through Numba's extension interface.

Each `intrinsic` here runs while Numba compiles a caller. It gets a typing context and the *types*
of the caller's arguments. It returns a signature, and a function `emit` that writes instructions
with llvmlite's builder. Callers leave out the context: they write ``lowest_bit(word)``.
"""

import operator
import platform
import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

FLAGS_PER_WORD = 64
STACK_ARRAY_SIZE = 1024

_BIT = ir.IntType(1)
_BYTE = ir.IntType(8)
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_FLUSH_BITS = 0x8040  # The bits of x86's MXCSR register that flush denormal results and operands.
_intrinsic: Any = intrinsic  # A type checker cannot know that callers pass no context.


# Pointers.


class Pointer(types.Type):
    """An array without bounds. LLVM is promised that arrays of different groups never overlap.

    It then vectorises loops and keeps sums in registers. If the promise were broken, it would
    silently reorder reads and writes. `source.py` checks it as it gives each array its slot.

    Attributes:
        dtype: The type of its entries.
        alias_group: For an operand of a stage, its slot. Other groups are named below.
    """

    def __init__(self, dtype: Any, alias_group: int) -> None:
        self.dtype = dtype
        self.alias_group = alias_group
        super().__init__(f"Pointer({dtype}, {alias_group})")


_NAMED_SLOTS_GROUP = 0  # All the arrays that `frames.py` names, which may overlap each other.
_FRAMES_GROUP = -1
_FIRST_STACK_GROUP = -2  # Further arrays on the stack count down from here.

FRAME = Pointer(types.int64, _FRAMES_GROUP)
STAGE = types.void(FRAME, types.int64, types.int64, types.int64)
"""Each compiled function takes a frame, a step's number, its thread's number and their count."""


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    """In machine code, a `Pointer` is just an address."""

    def __init__(self, manager: Any, kind: Pointer) -> None:
        super().__init__(manager, kind, manager[kind.dtype].get_data_type().as_pointer())


@type_callable(operator.getitem)
def _type_of_read(typing_context: Any) -> Any:
    return lambda pointer, index: pointer.dtype if isinstance(pointer, Pointer) else None


@type_callable(operator.setitem)
def _type_of_write(typing_context: Any) -> Any:
    return lambda pointer, index, value: types.none if isinstance(pointer, Pointer) else None


@lower_builtin(operator.getitem, Pointer, types.Any)
def _emit_read(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    pointer = signature.args[0]
    load = builder.load(_emit_address(context, builder, signature, args))
    _mark_alias_group(builder, load, pointer)
    return context.data_model_manager[pointer.dtype].from_data(builder, load)


@lower_builtin(operator.setitem, Pointer, types.Any, types.Any)
def _emit_write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    pointer, _, value_type = signature.args
    value = context.cast(builder, args[2], value_type, pointer.dtype)
    data = context.data_model_manager[pointer.dtype].as_data(builder, value)
    store = builder.store(data, _emit_address(context, builder, signature, args))
    _mark_alias_group(builder, store, pointer)
    return context.get_dummy_value()


def _emit_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """The address of an entry, in a call whose first arguments are a pointer and an index."""
    index = context.cast(builder, args[1], signature.args[1], types.int64)
    return builder.gep(args[0], [index])


def _mark_alias_group(builder: Any, access: Any, pointer: Pointer) -> None:
    """Tell LLVM's type-based alias analysis (TBAA) that each group is a type of its own."""
    node = builder.module.add_metadata
    offset = _INT64(0)
    root = node(["pcdyn"])
    group = node([f"group {pointer.alias_group}", root, offset])
    access.set_metadata("tbaa", node([group, group, offset]))


@_intrinsic(prefer_literal=True)
def array(typing_context: Any, frame: Any, slot: Any, dtype: Any) -> Any:
    """The array whose address is in a slot of a frame.

    A stage's source gives each operand's slot as a plain number, which becomes its alias group.
    """
    group = slot.literal_value if isinstance(slot, types.IntegerLiteral) else _NAMED_SLOTS_GROUP
    pointer = Pointer(dtype.instance_type, group)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _emit_read(context, builder, signature, args)
        return builder.inttoptr(address, context.get_value_type(pointer))

    return pointer(frame, slot, dtype), emit


@_intrinsic(prefer_literal=True)
def stack_array(typing_context: Any, number: Any) -> Any:
    """`STACK_ARRAY_SIZE` integers on the thread's stack. Give each such array another number."""
    pointer = Pointer(types.int32, _FIRST_STACK_GROUP - number.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.alloca(_INT32, STACK_ARRAY_SIZE)

    return pointer(number), emit


@_intrinsic
def frame_at(typing_context: Any, address: Any) -> Any:
    """The frame at an address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], _INT64.as_pointer())

    return FRAME(types.int64), emit


@_intrinsic
def call(
    typing_context: Any, address: Any, frame: Any, step: Any, thread: Any, n_threads: Any
) -> Any:
    """Call the stage at an address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_address, *arguments = args
        function_type = ir.FunctionType(ir.VoidType(), [x.type for x in arguments])
        builder.call(builder.inttoptr(function_address, function_type.as_pointer()), arguments)
        return context.get_dummy_value()

    return types.void(types.int64, *STAGE.args), emit


# Single instructions.


def _call_llvm(builder: Any, name: str, *args: Any) -> None:
    """Call one of LLVM's own functions that returns nothing, declaring it if need be."""
    function_type = ir.FunctionType(ir.VoidType(), [x.type for x in args])
    function = builder.module.globals.get(name) or ir.Function(builder.module, function_type, name)
    builder.call(function, args)


@_intrinsic
def select(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """One of two values of the same type, without a branch."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(*args)

    return if_true(condition, if_true, if_false), emit


@_intrinsic
def accumulate(typing_context: Any, pointer: Any, index: Any, value: Any) -> Any:
    """Add to an entry. A loop that does so may sum in another order, and so can be vectorised.

    Numba's `fastmath` would allow that for all of a function's arithmetic.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _emit_address(context, builder, signature, args)
        old = builder.load(address)
        term = context.cast(builder, args[2], value, pointer.dtype)
        store = builder.store(
            builder.fadd(old, term, flags=("reassoc", "contract", "nsz")), address
        )
        _mark_alias_group(builder, old, pointer)
        _mark_alias_group(builder, store, pointer)
        return context.get_dummy_value()

    return types.void(pointer, index, value), emit


@_intrinsic
def prefetch(typing_context: Any, pointer: Any, index: Any) -> Any:
    """Start to bring an entry into the cache. It need not exist."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        entry = _emit_address(context, builder, signature, args)
        address = builder.bitcast(entry, _BYTE.as_pointer())
        for_reading = _INT32(0)
        in_every_cache = _INT32(3)
        as_data = _INT32(1)
        _call_llvm(builder, "llvm.prefetch.p0", address, for_reading, in_every_cache, as_data)
        return context.get_dummy_value()

    return types.void(pointer, index), emit


@_intrinsic
def flags_as_bits(typing_context: Any, flags: Any, first: Any) -> Any:
    """A word with a bit for each of the next `FLAGS_PER_WORD` bytes, set if the byte is not 0."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(_BYTE, FLAGS_PER_WORD)
        entry = _emit_address(context, builder, signature, args)
        values = builder.load(builder.bitcast(entry, vector.as_pointer()), align=1)
        zeros = vector(None)
        return builder.bitcast(builder.icmp_unsigned("!=", values, zeros), _INT64)

    return types.int64(flags, first), emit


@_intrinsic
def lowest_bit(typing_context: Any, word: Any) -> Any:
    """The position of the lowest bit that is set. The word must not be 0."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_never_zero = _BIT(1)
        return builder.cttz(args[0], is_never_zero)

    return word(word), emit


@_intrinsic
def flush_denormals(typing_context: Any, wanted: Any) -> Any:
    """Set whether denormal numbers count as 0. Gives the last setting.

    Every decaying trace ends up among them, and x86 is very slow on them.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if platform.machine().lower() not in ("x86_64", "amd64"):
            return args[0]
        # The register can only be stored to memory, and loaded from there.
        memory = builder.alloca(_INT32)
        _call_llvm(builder, "llvm.x86.sse.stmxcsr", memory)
        old = builder.load(memory)

        other_bits = builder.and_(old, _INT32(~_FLUSH_BITS))
        flush_bits = builder.select(args[0], _INT32(_FLUSH_BITS), _INT32(0))
        builder.store(builder.or_(other_bits, flush_bits), memory)
        _call_llvm(builder, "llvm.x86.sse.ldmxcsr", memory)
        return builder.icmp_unsigned("!=", builder.and_(old, _INT32(_FLUSH_BITS)), _INT32(0))

    return types.boolean(types.boolean), emit


# Threads.

yield_core: Any = types.ExternalFunction(
    "SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32()
)
"""Let the operating system run another thread on this core."""


@_intrinsic
def atomic_increment(typing_context: Any, counter: Any, index: Any) -> Any:
    """Add 1, after all of this thread's earlier writes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        entry = _emit_address(context, builder, signature, args)
        builder.atomic_rmw("add", entry, _INT64(1), "release")
        return context.get_dummy_value()

    return types.void(counter, index), emit


@_intrinsic
def atomic_read(typing_context: Any, counter: Any, index: Any) -> Any:
    """Read a counter, before any of this thread's later reads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        entry = _emit_address(context, builder, signature, args)
        return builder.load_atomic(entry, "acquire", align=8)

    return types.int64(counter, index), emit
