"""Adding a field to `Format` breaks no stored description. `Later` plays the next release."""

import copy
import json
import pickle
from dataclasses import dataclass, field, fields

import pytest
import torch

from tsquant.checkpoint import manifest
from tsquant.checkpoint.manifest import Manifest, QuantizedRecord
from tsquant.formats import FORMATS, Format

VERSION_1 = (
    '{"name": "int4", "element": "int", "bits": 4, "group_size": 32, "zero_point": null, '
    '"scale_type": "float16", "outer_scale": null, "levels": null, "column_scale": false, '
    '"permutation": false, "activations": "auto"}'
)


@dataclass(frozen=True)
class Later(Format):
    trellis: int = field(default=0, metadata={"version": 3})


PLAIN, EXTENDED = Later("int4", "int", 4), Later("int4", "int", 4, trellis=32)


def unpickled_as(cls, format):
    """Loads a pickle of `format` in a release whose Format is `cls`."""
    old, new = (f"{each.__module__}\n{each.__name__}\n".encode() for each in (type(format), cls))
    return pickle.loads(pickle.dumps(format, protocol=2).replace(old, new))


def test_a_format_that_uses_nothing_new_is_still_version_1():
    for format in (FORMATS["int4"], PLAIN):
        assert (format.version, json.dumps(format.to_dict())) == (1, VERSION_1)
    assert Later.from_dict(json.loads(VERSION_1)) == PLAIN


def test_a_new_field_raises_the_version_and_older_readers_refuse_it():
    assert EXTENDED.version == 3
    assert Later.from_dict(EXTENDED.to_dict()) == copy.deepcopy(EXTENDED) == EXTENDED
    with pytest.raises(ValueError, match=r"unknown field 'trellis'.*upgrade tsquant"):
        Format.from_dict(EXTENDED.to_dict())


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
        unpickled_as(Format, EXTENDED)


def manifest_of(*formats):
    records = (QuantizedRecord(each, (8, 32), torch.float32, False, ()) for each in formats)
    return Manifest({f"{index}.weight": record for index, record in enumerate(records)}, {})


def test_a_manifest_gets_the_lowest_version_that_holds_it(monkeypatch):
    old_text = manifest_of(FORMATS["int4"]).to_json()
    with monkeypatch.context() as next_release:
        next_release.setattr(manifest, "Format", Later)
        next_release.setattr(manifest, "VERSION", 3)
        assert json.loads(manifest_of().to_json())["version"] == 1
        assert manifest_of(PLAIN).to_json() == old_text
        assert Manifest.from_json(old_text) == manifest_of(PLAIN)
        new_text = manifest_of(PLAIN, EXTENDED).to_json()
        assert Manifest.from_json(new_text) == manifest_of(PLAIN, EXTENDED)
    with pytest.raises(ValueError, match=r"version 3.*upgrade tsquant"):
        Manifest.from_json(new_text)


def test_the_reader_takes_every_version_that_a_format_can_need():
    assert max(each.metadata.get("version", 1) for each in fields(Format)) <= manifest.VERSION
