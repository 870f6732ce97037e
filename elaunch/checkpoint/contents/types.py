"""Knows the types of array by the names that safetensors and torch give them."""

from typing import NamedTuple


class ItemType(NamedTuple):
    name: str  # in safetensors
    size: int
    infinity: int = 0  # its bits; greater ones are NaN. It is 0 for a type that has neither.
    torch_name: str = ""
    storage_name: str = ""


TYPES = {
    each.name: each
    for each in (
        ItemType("F64", 8, 0x7FF << 52, "float64", "DoubleStorage"),
        ItemType("F32", 4, 0x7F800000, "float32", "FloatStorage"),
        ItemType("F16", 2, 0x7C00, "float16", "HalfStorage"),
        ItemType("BF16", 2, 0x7F80, "bfloat16", "BFloat16Storage"),
        ItemType("F8_E5M2", 1, 0x7C, "float8_e5m2"),
        ItemType("F8_E4M3", 1, 0x7F, "float8_e4m3fn"),  # its one NaN is reported as infinity
        ItemType("I64", 8, 0, "int64", "LongStorage"),
        ItemType("I32", 4, 0, "int32", "IntStorage"),
        ItemType("I16", 2, 0, "int16", "ShortStorage"),
        ItemType("I8", 1, 0, "int8", "CharStorage"),
        ItemType("U64", 8, 0, "uint64"),
        ItemType("U32", 4, 0, "uint32"),
        ItemType("U16", 2, 0, "uint16"),
        ItemType("U8", 1, 0, "uint8", "ByteStorage"),
        ItemType("BOOL", 1, 0, "bool", "BoolStorage"),
    )
}
_BY_TORCH_NAME = {
    name: each for each in TYPES.values() for name in (each.torch_name, each.storage_name) if name
}


def of_torch(name: str) -> ItemType | None:
    """Return the type that a dtype or a storage class has, by a name such as "torch.float32"."""
    return _BY_TORCH_NAME.get(name.rpartition(".")[2])
