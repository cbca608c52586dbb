import pytest
import torch

from tsquant.checkpoint import checkpoint_files, open_checkpoint, shards
from tsquant.checkpoint.lazy import open_lazily


@pytest.mark.parametrize(("shard_bytes", "count"), [(10**6, 1), (100, 2)])
def test_shards_without_a_manifest_are_plain(tmp_path, monkeypatch, shard_bytes, count):
    monkeypatch.setattr(shards, "SHARD_BYTES", shard_bytes)
    expected = {"matrix": torch.randn(4, 6), "stack": torch.randn(3, 2, 2)}
    writer = shards.ShardWriter(tmp_path)
    writer.add({"matrix": expected["matrix"]})
    first, *others = expected["stack"].split(1)
    writer.add({"stack": first}, slices=3)
    for other in others:
        writer.extend({"stack": other})
    writer.finish()

    files = checkpoint_files(tmp_path)
    assert len(files) == count
    assert open_checkpoint(files) is None
    with open_lazily(files) as tensors:
        assert tensors.metadata == {"format": "pt"}
        actual = {key: tensors.read(key) for key in tensors}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)
