import math

import pytest
import torch
import transformers
from checks import REFUSALS
from devices import DTYPES
from hypothesis import given, settings
from hypothesis import strategies as st

from tsquant.kernels.cpu.sampling import UNIFORM_RANGE, Settings, process_logits, sample

# Transformers sums in float32, so a token this near the edge of top-p may go either way.
EDGE = 2e-6


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with torch.device("cpu"):
        yield


def expected(logits, given, slack=0.0):
    """Returns the scores of Transformers' processors. Positive slack loosens top-p and min-p."""
    scores = logits.float()
    if given.history is not None:
        penalize = transformers.RepetitionPenaltyLogitsProcessor(given.penalty)
        rows = zip(given.history, given.history_starts, scores, strict=True)
        scores = torch.cat([penalize(ids[None, start:], row[None]) for ids, start, row in rows])
    processors = transformers.LogitsProcessorList()
    if given.banned is not None:
        processors.append(transformers.SuppressTokensLogitsProcessor(given.banned.tolist()))
    processors.append(transformers.TemperatureLogitsWarper(given.temperature))
    if given.top_k:
        processors.append(transformers.TopKLogitsWarper(given.top_k))
    if given.top_p < 1:
        top_p = min(1, max(0, given.top_p + slack))
        processors.append(transformers.TopPLogitsWarper(top_p, -math.inf, given.top_p_keeps))
    min_p = min(1, given.min_p * (1 - 10 * slack))
    processors.append(transformers.MinPLogitsWarper(min_p, -math.inf, given.min_p_keeps))
    return processors(None, scores)


def assert_processed_as_by_transformers(logits, given):
    scores = process_logits(logits, *given)
    strict, loose = expected(logits, given, -EDGE), expected(logits, given, EDGE)
    whole = expected(logits, given._replace(top_k=0, top_p=1.0, min_p=0.0))
    assert ((scores == whole) | (scores == -math.inf)).all()
    # torch's sort is not stable, so it keeps any of the tokens that tie at the edge. Tokens far
    # below the peak tie too, since their probabilities underflow.
    floor = whole.amax(-1, keepdim=True) - 80
    ours, strict, loose = (each.sort().values.clamp(floor) for each in (scores, strict, loose))
    assert ((ours == strict) | (ours == loose)).all()
    return scores


def assert_inverts_the_distribution(logits, given, scores, count):
    """Checks that each uniform falls within its token's stretch of the cumulative distribution."""
    uniforms = torch.arange(count) * (UNIFORM_RANGE // count) + 12345
    uniforms[0], uniforms[-1] = 0, UNIFORM_RANGE - 1
    for row, probabilities in enumerate(scores.double().softmax(-1)):
        one = given
        if given.history is not None:
            one = given._replace(
                history=given.history[row].expand(count, -1),
                history_starts=given.history_starts[row].expand(count),
            )
        tokens = sample(logits[row].expand(count, -1), *one, uniforms)[:, 0]
        ends, points = probabilities.cumsum(0)[tokens], uniforms.double() / UNIFORM_RANGE
        assert (probabilities[tokens] > 0).all()
        assert (ends - probabilities[tokens] - EDGE <= points).all()
        assert (points <= ends + EDGE).all()
        again = sample(scores[row].expand(count, -1), *Settings(), uniforms)[:, 0]
        assert torch.equal(tokens, again)


@st.composite
def cases(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    torch.manual_seed(draw(st.integers(0, 2**16)))
    rows, size = one_of(1, 3), one_of(1, 5, 64, 65, 200, 1500)
    logits = torch.randn(rows, size) * one_of(1, 0, 0.01, 4, 60) + one_of(0, -20)
    if step := one_of(0, 0.5):
        logits = (logits / step).round() * step
    logits[:, 1:][torch.rand(rows, size - 1) < one_of(0, 0.5, 0.99)] = -math.inf
    given = Settings(
        temperature=one_of(1.0, 0.7, 0.05, 3.0),
        top_k=one_of(0, 0, 1, 3, 50, 700),
        top_p=one_of(1.0, 0.9, 0.5, 0.0, 0.999),
        top_p_keeps=one_of(1, 1, 4, 90),
        min_p=one_of(0.0, 0.0, 0.05, 0.6, 1.0),
        min_p_keeps=one_of(1, 1, 3),
    )
    if one_of(False, True):
        history, starts = torch.randint(size, (rows, 30)), torch.randint(25, (rows,))
        given = given._replace(history=history, history_starts=starts, penalty=one_of(1.3, 0.6))
    if one_of(False, True):
        given = given._replace(banned=torch.randint(1, size + 3, (6,)))
    return logits.to(one_of(*DTYPES)), given


@settings(max_examples=100)
@given(cases())
def test_the_distribution_is_that_of_transformers(case):
    logits, given = case
    scores = assert_processed_as_by_transformers(logits, given)
    assert_inverts_the_distribution(logits, given, scores, count=64)
    assert torch.equal(sample(logits, *given, None), scores.argmax(-1, keepdim=True))


@pytest.mark.parametrize("spread", [0.02, 1, 6])
@pytest.mark.parametrize("top_k", [0, 40, 5000])
def test_a_large_vocabulary(spread, top_k):
    logits = (torch.randn(1, 151_665) * spread).bfloat16()
    given = Settings(temperature=0.8, top_k=top_k, top_p=0.9)
    scores = assert_processed_as_by_transformers(logits, given)
    assert_inverts_the_distribution(logits, given, scores, count=16)


def test_top_p_keeps_the_last_of_the_tokens_that_tie_and_top_k_keeps_them_all():
    logits = torch.zeros(1, 200)
    assert (
        process_logits(logits, *Settings(top_p=0.25))[0].isfinite().tolist() == [0] * 150 + [1] * 50
    )
    assert process_logits(logits, *Settings(top_k=3)).isfinite().all()


def test_a_sweep_gives_each_token_its_share():
    logits, given = torch.randn(1, 300) * 2, Settings(top_p=0.95)
    uniforms = torch.arange(2**14) * (UNIFORM_RANGE >> 14)
    counts = sample(logits.expand(2**14, -1), *given, uniforms)[:, 0].bincount(minlength=300)
    assert (counts - expected(logits, given)[0].softmax(0) * 2**14).abs().max() < 1.01


def test_only_the_last_token_of_strided_logits_counts():
    logits = torch.randn(5, 3, 400).transpose(0, 1)
    for view in (logits, logits[..., ::2], logits[..., 7:]):
        assert torch.equal(process_logits(view, *Settings()), view[:, -1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("place", "value"), [([70, 90], math.nan), ([70, 90], math.inf), (slice(None), -math.inf)]
)
def test_a_row_without_a_distribution_has_an_argmax_but_no_sample(dtype, place, value):
    logits = torch.randn(2, 100).to(dtype)
    logits[1, place] = value
    assert torch.equal(sample(logits, *Settings(), None), logits.argmax(-1, keepdim=True))
    given, uniforms = Settings(top_k=5, top_p=0.9), torch.zeros(2, dtype=torch.int64)
    for scores in (logits, process_logits(logits, *given)):
        with pytest.raises(RuntimeError, match="`inf` or `nan`"):
            sample(scores, *given, uniforms)


def test_a_ban_hides_nan_and_unknown_tokens_are_ignored():
    logits = torch.tensor([[1.0, math.nan, 2.0]])
    given = Settings(torch.tensor([[-1, 3, 2**40]]), None, 9.0, torch.tensor([1, -5, 64]))
    assert process_logits(logits, *given).tolist() == [[1.0, -math.inf, 2.0]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": torch.zeros(8)}, "shape"),
        ({"logits": torch.zeros(2, 0, 8)}, "shape"),
        ({"logits": torch.zeros(2, 0)}, "vocabulary"),
        ({"logits": torch.zeros(2, 8).double()}, "float32"),
        ({"history": torch.zeros(3, 4).long()}, "history"),
        ({"history_starts": torch.zeros(2).int()}, "start"),
        ({"banned": torch.zeros(2)}, "banned"),
        ({"temperature": 0.0}, "positive"),
        ({"top_k": -1}, "top_k"),
        ({"top_p": math.nan}, "top_p"),
        ({"uniforms": torch.zeros(1).long()}, "uniform"),
        ({"uniforms": torch.tensor([0, UNIFORM_RANGE])}, "uniform"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    arguments = {"logits": torch.zeros(2, 8), **Settings()._asdict(), "uniforms": None} | changes
    with pytest.raises(REFUSALS, match=message):
        sample(*(each.cpu() if torch.is_tensor(each) else each for each in arguments.values()))


def test_opcheck():
    arguments = (torch.randn(2, 3, 70), *Settings(top_k=5))
    for op, rest in ((process_logits, ()), (sample, (torch.tensor([0, 5]),))):
        assert set(torch.library.opcheck(op, (*arguments, *rest)).values()) == {"SUCCESS"}
