"""Packing a kernel's struct from its source."""

import struct

import pytest

from float8.kernels.runtime.arguments import Struct

ARGUMENTS = Struct("Arguments", ["struct Arguments {\n  int m;\n  const float* x;\n  float gain;\n};"])


def test_fields_land_where_a_compiler_puts_them():
    assert ARGUMENTS.packer(gain=0.5)(x=2**40, m=3) == struct.pack("i4xQf4x", 3, 2**40, 0.5)


@pytest.mark.parametrize(
    ("constants", "fields", "name"),
    [({"m": 1}, {"x": 0}, "gain"), ({"m": 1, "gain": 1}, {"x": 0, "y": 0}, "y"), ({"n": 1}, {}, "n")],
)
def test_a_missing_or_unknown_field_is_named(constants, fields, name):
    with pytest.raises(TypeError, match=f"'{name}'"):
        ARGUMENTS.packer(**constants)(**fields)
