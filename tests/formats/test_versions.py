"""Adding a field to `Format` breaks no stored description. `Later` plays the next release."""

import copy
import json
import pickle
from dataclasses import dataclass, field

import pytest

from tsquant.formats import FORMATS, Format

VERSION_1 = (
    '{"name": "int4", "element": "int", "bits": 4, "group_size": 32, "zero_point": null, '
    '"scale_type": "float16", "outer_scale": null, "levels": null, "column_scale": false, '
    '"permutation": false, "activations": "auto"}'
)


@dataclass(frozen=True)
class Later(Format):
    rotation: int = field(default=0, metadata={"version": 2})


PLAIN, ROTATED = Later("int4", "int", 4), Later("int4", "int", 4, rotation=32)


def unpickled_as(cls, format):
    """Loads a pickle of `format` in a release whose Format is `cls`."""
    old, new = (f"{each.__module__}\n{each.__name__}\n".encode() for each in (type(format), cls))
    return pickle.loads(pickle.dumps(format, protocol=2).replace(old, new))


def test_a_format_that_uses_nothing_new_is_still_version_1():
    for format in (FORMATS["int4"], PLAIN):
        assert (format.version, json.dumps(format.to_dict())) == (1, VERSION_1)
    assert Later.from_dict(json.loads(VERSION_1)) == PLAIN


def test_a_new_field_raises_the_version_and_older_readers_refuse_it():
    assert ROTATED.version == 2
    assert Later.from_dict(ROTATED.to_dict()) == copy.deepcopy(ROTATED) == ROTATED
    with pytest.raises(ValueError, match=r"unknown field 'rotation'.*upgrade tsquant"):
        Format.from_dict(ROTATED.to_dict())


@pytest.mark.parametrize("name", json.loads(VERSION_1))
def test_every_field_of_version_1_is_required(name):
    values = json.loads(VERSION_1)
    del values[name]
    with pytest.raises(ValueError, match="must have the fields"):
        Later.from_dict(values)


def test_pickles_follow_the_same_rules():
    assert unpickled_as(Later, FORMATS["int4"]) == PLAIN
    assert unpickled_as(Format, PLAIN) == FORMATS["int4"]
    with pytest.raises(ValueError, match="upgrade tsquant"):
        unpickled_as(Format, ROTATED)
