import torch
from hypothesis import given
from hypothesis import strategies as st

from tsquant.formats.bits import pack_bits, unpack_bits


@given(st.integers(2, 8), st.lists(st.integers(0, 255), min_size=1, max_size=70))
def test_a_row_is_one_little_endian_number(bits, values):
    codes = [value % 2**bits for value in values]
    number = sum(code << bits * position for position, code in enumerate(codes))
    stream = pack_bits(torch.tensor([codes], dtype=torch.uint8), bits)
    assert bytes(stream[0].tolist()) == number.to_bytes(-(-len(codes) * bits // 8), "little")
    assert unpack_bits(stream, bits, len(codes)).tolist() == [codes]
