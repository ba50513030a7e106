"""Random operators: their distributions, and the generator as a part of the state."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graphs import compiled as built
from onnx.parser import parse_model
from scipy import stats
from torch import distributions, nn

import roulade
from roulade import RouladeError, UnsupportedError, ops

N = 20_000
UNLIKELY = 1e-4  # A p-value.
WEIGHTS = [1.0, 0.0, 2.0, 5.0, 0.0]


def follows(sample, law):
    sample = np.asarray(sample, np.float64).ravel()
    if isinstance(getattr(law, "dist", law), stats.rv_continuous):
        return stats.kstest(sample, law.cdf).pvalue > UNLIKELY
    values = np.unique(sample)
    gap = np.searchsorted(np.sort(sample), values, "right") / sample.size - law.cdf(values)
    return law.pmf(values).all() and stats.kstwo.sf(abs(gap).max(), sample.size) > UNLIKELY


def categorical(weights):
    return stats.rv_discrete(values=(range(len(weights)), np.divide(weights, sum(weights))))


LAWS = {
    "rand": (lambda x: torch.rand(N), stats.uniform()),
    "rand64": (lambda x: torch.rand_like(x, dtype=torch.float64), stats.uniform()),
    "uniform_": (lambda x: x.clone().uniform_(-2, 3), stats.uniform(-2, 5)),
    "randn": (lambda x: torch.randn_like(x), stats.norm()),
    "normal": (lambda x: torch.normal(x + 1, 3.0), stats.norm(2, 3)),
    "normal_": (lambda x: torch.empty(N).normal_(1, 2), stats.norm(1, 2)),
    "difference": (lambda x: torch.randn(N) - torch.randn(N), stats.norm(0, 2**0.5)),
    "randint": (lambda x: torch.randint(-3, 4, (N,)), stats.randint(-3, 4)),
    "bernoulli": (lambda x: torch.bernoulli(x * 0.3), stats.bernoulli(0.3)),
    "exponential_": (lambda x: x.clone().exponential_(2), stats.expon(0, 0.5)),
    "cauchy_": (lambda x: x.clone().cauchy_(1, 2), stats.cauchy(1, 2)),
    "log_normal_": (lambda x: x.clone().log_normal_(0, 0.5), stats.lognorm(0.5)),
    "geometric_": (lambda x: x.clone().geometric_(0.2), stats.geom(0.2)),
    "few": (lambda x: torch.poisson(x * 3), stats.poisson(3)),
    "many": (lambda x: torch.poisson(x * 11), stats.poisson(11)),
    "gamma": (lambda x: distributions.Gamma(x * 0.4, x).sample(), stats.gamma(0.4)),
    "beta": (lambda x: distributions.Beta(x * 2, x * 5).sample(), stats.beta(2, 5)),
    "multinomial": (lambda x: torch.tensor(WEIGHTS).multinomial(N, True), categorical(WEIGHTS)),
    "many of each row": (
        lambda x: (x[:400, None] * torch.tensor(WEIGHTS)).multinomial(50, True),
        categorical(WEIGHTS),
    ),
    "first of two": (
        lambda x: (x[:, None] * torch.tensor(WEIGHTS)).multinomial(2)[:, 0],
        categorical(WEIGHTS),
    ),
    "gumbel": (
        lambda x: F.gumbel_softmax((x[:, None] * torch.tensor(WEIGHTS)).log()).argmax(1),
        categorical(WEIGHTS),
    ),
}


def test_pytorchs_distributions():
    x = torch.ones(N)
    compiled = roulade.compile(lambda x: {k: draw(x) for k, (draw, _) in LAWS.items()}, (x,))
    assert [k for k, sample in compiled(x).items() if not follows(sample, LAWS[k][1])] == []


def test_onnxs_distributions():
    model = parse_model(f"""<ir_version: 10, opset_import: ["": 22]>
    g (float[n] x, float[1, 5] logits) => (float[?] a, double[?] b, float[?] c, int32[1, ?] d) {{
        a = RandomNormalLike <mean = 1.0, scale = 2.0, seed = 3.0> (x)
        b = RandomUniform <shape = [{N}], low = 2.0, high = 5.0, dtype = 11> ()
        c = Bernoulli(x)
        d = Multinomial <sample_size = {N}> (logits)
    }}""")
    logits = torch.tensor([WEIGHTS]).log().numpy()
    samples = roulade.compile(model)(np.full(N, 0.25, np.float32), logits)
    laws = stats.norm(1, 2), stats.uniform(2, 3), stats.bernoulli(0.25), categorical(WEIGHTS)
    assert all(follows(*pair) for pair in zip(samples, laws, strict=True))


def test_samples_without_replacement_do_not_repeat():
    def draw(x):
        return torch.randperm(x.shape[0]), x.multinomial(3)

    order, picked = roulade.compile(draw, (torch.tensor(WEIGHTS),))(torch.tensor(WEIGHTS))
    assert (sorted(order.tolist()), sorted(picked.tolist())) == ([0, 1, 2, 3, 4], [0, 2, 3])


def walk(x):
    steps = []
    for row in x:
        noise = torch.randn_like(row)
        if row.sum() > 0:
            noise = (noise + torch.randn_like(row)) / 2**0.5
        steps.append(noise)
    return torch.stack(steps)


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_each_trip_branch_and_call_draws_anew(executor):
    x, shapes = torch.randn(300, 16), ({0: torch.export.Dim("T")},)
    compiled = roulade.compile(walk, (x[:5],), dynamic_shapes=shapes, executor=executor)
    both = torch.cat([compiled(x), compiled(x)])
    assert follows(both, stats.norm()) and len(both.unique(dim=0)) == 600
    assert abs(np.corrcoef(both[1:].ravel(), both[:-1].ravel())[0, 1]) < 0.05


def noisy(x):
    return x + torch.randn_like(x), (x * 0 + 1).multinomial(5, True)


def test_a_seed_gives_the_same_numbers_on_any_threads_executor_and_copy(tmp_path):
    x = torch.zeros(200_000)
    first = roulade.compile(noisy, (x,), threads=2)
    first.export(tmp_path / "noisy.so")
    unseeded = first(x)
    first.seed(7)
    twin, expected = first.clone(threads=1), [first(x), first(x)]
    assert not expected[0][0].equal(unseeded[0]) and not expected[0][0].equal(expected[1][0])
    others = roulade.load(tmp_path / "noisy.so"), roulade.compile(noisy, (x,), executor="vm")
    for model in others:
        model.seed(7)
    for model in twin, *others:
        torch.testing.assert_close([model(x), model(x)], expected, rtol=0, atol=0)
    first.reset()
    torch.testing.assert_close(first(x), unseeded, rtol=0, atol=0)


def test_the_check_takes_no_coin_for_a_fault():
    roulade.compile(lambda x: [torch.rand(()) < x[k] for k in range(40)], (torch.ones(40) / 2,))


@pytest.mark.parametrize("weights", [[0.0, 0.0], [1.0, -1.0], [1.0, float("nan")]])
def test_weights_that_are_no_distribution_end_the_call(weights):
    compiled = roulade.compile(lambda x: x.multinomial(1), (torch.ones(2),), check=False)
    with pytest.raises(RouladeError, match="probabilities to sample from"):
        compiled(torch.tensor(weights))


class Prenet(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.75, training=True)


def test_dropout_that_a_model_keeps_in_eval_mode_is_random():
    y = roulade.compile(Prenet().eval(), (torch.ones(N),))(torch.ones(N))
    assert follows(y / 4, stats.bernoulli(0.25))


def test_a_model_that_seeds_itself_is_refused():
    def repeats(x):
        torch.manual_seed(3)
        return x + torch.randn(2)

    with pytest.raises(UnsupportedError, match="manual_seed"):
        roulade.compile(repeats, (torch.ones(2),))


def test_torch_compile_leaves_random_numbers_to_pytorch():
    def jittered(x):
        return x.exp() + torch.rand_like(x)

    results = []
    with pytest.warns(UserWarning, match="manual_seed"):
        for function in jittered, torch.compile(jittered, backend="roulade"):
            torch.manual_seed(1)
            results.append(function(torch.ones(5)))
    torch.testing.assert_close(*results)


def test_the_cipher_gives_its_published_answers():
    """From Random123's known-answer tests, for 2x32 with 20 rounds."""
    keys = np.array([0, 2**64 - 1, 0x03707344_13198A2E], np.uint64)
    counters = np.array([0, 2**64 - 1, 0x85A308D3_243F6A88], np.uint64)
    bits = built(lambda *words: ops.apply("threefry", *words), keys, counters)(keys, counters)
    assert bits.tolist() == [0x99BA4EFE_6B200159, 0xBB002BE7_1CB996FC, 0x483DF7A0_C4923A9C]
