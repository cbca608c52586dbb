from dataclasses import replace
from itertools import pairwise

import pytest
from checks import assert_same_weight
from samples import LAYOUTS, VARIANTS, random_weight, uneven_values

from tsquant import QuantizedTensor, TsQuantWarning
from tsquant.formats import FORMATS, named_format
from tsquant.formats.slicing import Piece, cut, format_for_cuts, join, regroup

EVERY_FORMAT = LAYOUTS | {
    name: named_format(options["format"], **{k: v for k, v in options.items() if k != "format"})
    for name, options in VARIANTS.items()
} | {"int3-row": replace(FORMATS["int3"], group_size="row")}  # fmt: skip


@pytest.mark.parametrize("name", EVERY_FORMAT)
@pytest.mark.parametrize(("shape", "transposed"), [((19, 107), False), ((3, 107, 19), True)])
def test_pieces_keep_their_values_and_join_bit_for_bit(name, shape, transposed):
    weight = QuantizedTensor._from_float(uneven_values(*shape), EVERY_FORMAT[name], transposed)
    whole, values = weight._stored(), weight.dequantize()
    for dim, size in enumerate(shape):
        is_input = dim == whole.input_axis
        starts = [0, 16, 80] if is_input and weight.format.group_size != "row" else [0, 1, size - 1]
        format, pieces = format_for_cuts(weight.format, starts if is_input else []), []
        for start, stop in pairwise([*starts, size]):
            region = [range(start, stop) if at == dim else range(n) for at, n in enumerate(shape)]
            piece = QuantizedTensor._from_stored(cut(whole, region, format), weight.dtype)
            assert piece.dequantize().equal(values.narrow(dim, start, stop - start))
            pieces.append(Piece(tuple(span.start for span in region), piece._stored()))
        joined = regroup(join(pieces[::-1], shape), weight.format)
        assert_same_weight(QuantizedTensor._from_stored(joined, weight.dtype), weight)


def test_a_slice_of_inputs_stays_quantized_where_groups_allow(kernel):
    weight = random_weight(20, 100)
    piece = weight[:, 48:91]
    assert (piece.kernel, piece.format.group_size) == (kernel, 16)
    assert piece.dequantize().equal(weight.dequantize()[:, 48:91])
    with pytest.raises(RuntimeError, match="cannot write to a part"):
        piece.copy_(piece)
    with pytest.warns(TsQuantWarning, match="dequantizes"):
        assert weight[:, 40:].equal(weight.dequantize()[:, 40:])


def test_groups_with_different_scales_do_not_merge():
    stored = random_weight(16, 64)._stored()
    assert regroup(stored, replace(stored.format, group_size=64)) is None
    assert regroup(stored, replace(stored.format, bits=5)) is None


def test_pieces_that_were_rounded_apart_do_not_join():
    halves = [random_weight(16, 32, variant="nvfp4")._stored() for _ in range(2)]
    with pytest.raises(ValueError, match="disagree on their shared 'outer_scale'"):
        join([Piece((0, 0), halves[0]), Piece((16, 0), halves[1])], (32, 32))


def test_permuted_columns_are_not_cut():
    with pytest.raises(ValueError, match="stored in another order"):
        format_for_cuts(replace(FORMATS["int4"], permutation=True), [0, 32])
