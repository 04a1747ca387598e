"""The element types that kernels handle."""

from enum import Enum


class DType(Enum):
    """Members are named as in PyTorch, but for `boolean`."""

    uint8 = ("uchar", 1, 0)
    int8 = ("char", 1, 1)
    int16 = ("short", 2, 2)
    int32 = ("int", 4, 3)
    int64 = ("long", 8, 4)
    float16 = ("half", 2, 5)
    float32 = ("float", 4, 6)
    boolean = ("bool", 1, 11)
    bfloat16 = ("bfloat", 2, 15)
    uint32 = ("uint", 4, 28)

    def __init__(self, msl: str, size: int, scalar_type: int) -> None:
        self.msl = msl
        self.size = size
        self.scalar_type = scalar_type  # ExecuTorch's number for it

    @property
    def is_float(self) -> bool:
        return self in (DType.float16, DType.bfloat16, DType.float32)

    @property
    def computed_as(self) -> "DType":
        """The type that holds such an element in a register. Narrow types are only storage."""
        if self.is_float:
            return DType.float32
        if self in (DType.uint8, DType.int8, DType.int16):
            return DType.int32
        return self
