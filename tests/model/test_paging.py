import pytest
import torch
import torch.nn.functional as F

from tsquant.model.calibration.context import saving_activations_on_disk
from tsquant.model.paging import PagedTensor, Pager

VALUES = torch.arange(48.0).view(6, 8)


@pytest.fixture
def reads():
    return []


@pytest.fixture
def paged(reads):
    """Two weights, of which one fits in memory."""
    pager = Pager(VALUES.nbytes, torch.device("cpu"))
    return [pager.tensor(VALUES, lambda n=n: reads.append(n) or VALUES + n) for n in range(2)]


def test_views_read_nothing_and_have_the_right_values(paged, reads):
    view = paged[0].T[1:5].unbind()[2]
    assert (type(view), reads) == (PagedTensor, [])
    assert view.data_ptr() == paged[0].data_ptr() + 3 * 4
    assert view.equal(VALUES[:, 3])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "op", [lambda x: x.T.reshape(-1), lambda x: x.half(), lambda x: x.view(torch.int32)]
)
def test_ops_that_may_or_may_not_be_views(paged, mode, op):
    with mode():
        assert op(paged[0]).equal(op(VALUES))


def test_autograd_keeps_no_values(paged, reads):
    input = torch.ones(1, 8, requires_grad=True)
    (F.linear(input, paged[0]) @ paged[1]).sum().backward()
    assert reads == [0, 1, 0]
    assert input.grad.equal((VALUES + 1).sum(1)[None] @ VALUES)


def test_a_write_is_not_lost(paged):
    paged[0][1:].mul_(0)
    assert paged[1].sum() > 0
    assert paged[0].sum() == VALUES[0].sum()


def test_a_saved_slice_takes_only_its_own_room_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    values = torch.randn(32, 1 << 15, requires_grad=True)
    with saving_activations_on_disk():
        loss = sum(row.sin().sum() for row in values)
        assert (
            values.nbytes < sum(x.stat().st_size for x in tmp_path.glob("*/*")) < 2 * values.nbytes
        )
        loss.backward()
    assert values.grad.equal(values.cos())
