"""Each gradient method against a reference implementation, and the contract of all adapters."""

import math
from copy import deepcopy
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist, squareform
from scipy.special import softmax
from torch import nn
from torch.nn import functional as F

from support import SIGNS, add_step_hook, have_equal_weights, send_sigterm
from weatherproof import Adapter, adapt
from weatherproof.adaptation import roid
from weatherproof.adaptation.batchnorm import BatchNorm
from weatherproof.adaptation.eata import Eata
from weatherproof.adaptation.sar import Sar
from weatherproof.adaptation.tent import Tent
from weatherproof.data.synthetic.corruptions import apply_corruption
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.errors import UserError
from weatherproof.evaluation.inference import predict_logits, schedule_steps
from weatherproof.evaluation.metrics import Outcomes
from weatherproof.evaluation.scoring import score_sets, summarise_logits
from weatherproof.runtime.engine import Engine
from weatherproof.schema.conditions import Condition
from weatherproof.schema.jobs import Stream

K, RATE = 14, 0.008
SGD = {"optimiser": "sgd", "rate": RATE}
NORMS = {
    "batch": nn.BatchNorm2d,
    "group": lambda width: nn.GroupNorm(2, width),
    "layer": lambda width: nn.LayerNorm([width, 8, 8]),
}
CLEAN = draw_signs("train", 560, 16, 0)
HAZY = apply_corruption(draw_signs("test", 2800, 16, 0), Condition("test", "haze", 3))
BATCHES = convert_to_tensor(HAZY.images[np.random.default_rng(0).permutation(2800)[:192]]).split(32)


@pytest.fixture(scope="module", params=NORMS)
def network(request):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1))
    for _ in range(4):
        network.extend([NORMS[request.param](16), nn.ReLU(), nn.Conv2d(16, 16, 3, 1, 1)])
    network.extend([nn.Flatten(), nn.Dropout(0.2), nn.Linear(16 * 64, K)])
    optimiser = torch.optim.Adam(network.parameters(), 0.003)
    images = convert_to_tensor(CLEAN.images)
    for _ in range(150):
        rows = torch.randint(len(images), (32,))
        optimiser.zero_grad()
        F.cross_entropy(network(images[rows]), torch.tensor(CLEAN.labels)[rows]).backward()
        optimiser.step()
    return network.eval()


def build_reference(network, layers=4):
    """The network with train-mode batch norm, the weights that learn, and their optimiser."""
    network = deepcopy(network)
    norms = [network[1 + 3 * number].train() for number in range(4)]
    weights = [parameter for norm in norms[:layers] for parameter in (norm.weight, norm.bias)]
    return network, weights, torch.optim.SGD(weights, RATE, momentum=0.9)


def compute_entropies(logits):
    return torch.distributions.Categorical(logits=logits).entropy()


def step_optimiser(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def assert_matches_reference(adapter, expected, batches=BATCHES):
    """Compare all batches, also after a reset, and check that the steps change the logits."""
    for _ in range(2):
        adapter.reset()
        torch.manual_seed(0)
        actual = [adapter(batch) for batch in batches]
        assert torch.allclose(torch.cat(actual), torch.cat(expected), atol=2e-3)
    adapter.reset()
    assert not torch.allclose(adapter(batches[-1]), expected[-1], atol=2e-2)


def test_tent(network):
    (model, _, optimiser), expected = build_reference(network), []
    for batch in BATCHES:
        expected.append(model(batch))
        step_optimiser(optimiser, compute_entropies(expected[-1]).mean())
    before = deepcopy(network)
    assert_matches_reference(Tent(network, **SGD), expected)
    assert have_equal_weights(network, before)


def test_eata(network):
    (model, weights, optimiser), expected, mean = build_reference(network), [], None
    clean = convert_to_tensor(CLEAN.images[::7]).split(40)
    source = deepcopy(weights)
    margin = 0.4 * math.log(K)
    fisher = [0] * len(weights)
    for batch in clean:
        logits = model(batch)
        gradients = torch.autograd.grad(F.cross_entropy(logits, logits.argmax(1)), weights)
        fisher = [
            total + gradient**2 / len(clean)
            for total, gradient in zip(fisher, gradients, strict=True)
        ]
    for batch in BATCHES:
        expected.append(logits := model(batch))
        entropies, probabilities = compute_entropies(logits), logits.softmax(1).detach()
        selected = [index for index in range(len(batch)) if entropies[index] < margin]
        if mean is not None:
            selected = [
                index
                for index in selected
                if probabilities[index] @ mean / probabilities[index].norm() / mean.norm() < 0.3
            ]
        if selected:
            mean = (
                probabilities[selected].mean(0)
                if mean is None
                else 0.9 * mean + 0.1 * probabilities[selected].mean(0)
            )
            loss = (entropies[selected] * torch.exp(margin - entropies[selected]).detach()).mean()
            for importance, parameter, source_parameter in zip(
                fisher, weights, source, strict=True
            ):
                loss = (
                    loss + 500 * (importance * (parameter - source_parameter.detach()) ** 2).sum()
                )
            step_optimiser(optimiser, loss)
    adapter = Eata(network, beta=500, similarity=0.3, **SGD)
    adapter.prepare(clean)
    assert_matches_reference(adapter, expected)


def start_default_eata(class_count):
    adapter = Eata(nn.LayerNorm(class_count))
    adapter(torch.rand(2, class_count))
    return adapter


def test_eata_defaults_match_published_values():
    ten, thousand = map(start_default_eata, (10, 1000))
    assert (ten.beta, ten.similarity) == (1, 0.4)
    assert (thousand.beta, thousand.similarity) == pytest.approx((2000, 0.05), rel=1e-4)


def test_eata_defaults_for_100_classes_are_those_of_release_0_2():
    """On a power law, 100 classes have the geometric means of the values for 10 and 1,000."""
    adapter = start_default_eata(100)
    assert (adapter.beta, adapter.similarity) == pytest.approx((2000**0.5, 0.02**0.5), rel=1e-4)


@pytest.mark.parametrize("collapses", [False, True])
def test_sar(collapses, network):
    (model, weights, optimiser), expected, average = build_reference(network, layers=3), [], None
    margin, source = 0.4 * math.log(K), deepcopy(model.state_dict())
    for batch in BATCHES:
        expected.append(logits := model(batch))
        confident = compute_entropies(logits) < margin
        gradients = torch.autograd.grad(compute_entropies(logits)[confident].mean(), weights)
        moves = [
            0.05 * gradient / sum((gradient**2).sum() for gradient in gradients).sqrt()
            for gradient in gradients
        ]
        for parameter, move in zip(weights, moves, strict=True):
            parameter.data += move
        perturbed = compute_entropies(model(batch))[confident]
        loss = perturbed[perturbed < margin].mean()
        optimiser.zero_grad()
        loss.backward()
        for parameter, move in zip(weights, moves, strict=True):
            parameter.data -= move
        optimiser.step()
        average = loss.item() if average is None else 0.9 * average + 0.1 * loss.item()
        if average < 9 * collapses:
            model.load_state_dict(source)
            optimiser, average = torch.optim.SGD(weights, RATE, momentum=0.9), None
    adapter = Sar(network, rho=0.05, collapse=9 * collapses, **SGD)
    if collapses:  # so each batch is predicted with the source weights
        assert torch.allclose(
            torch.cat([adapter(batch) for batch in BATCHES]), torch.cat(expected), atol=1e-3
        )
    else:
        assert_matches_reference(adapter, expected)


@pytest.mark.parametrize("name", ["roid", "cmf"])
def test_roid_and_cmf(name, network):
    (model, weights, _), expected, mean = build_reference(network), [], torch.ones(K) / K
    optimiser = torch.optim.SGD(weights, RATE, momentum=0.9, nesterov=True)
    source, hidden = deepcopy(weights), [parameter.data.clone() for parameter in weights]
    v, q = 0, 0.005 * sum(parameter.numel() for parameter in weights) / 38400
    torch.manual_seed(0)
    for batch in BATCHES:
        logits = model(batch)
        probabilities = logits.softmax(1)
        with torch.no_grad():
            scaled = [
                (values - values.min()) / (values.max() - values.min())
                for values in (
                    1 - probabilities @ mean / probabilities.norm(dim=1) / mean.norm(),
                    -compute_entropies(logits),
                )
            ]
            selected, weight = scaled[0] >= scaled[0].mean(), torch.exp(3 * scaled[0] * scaled[1])
            mean = 0.9 * mean + 0.1 * probabilities.mean(0)
        capped, other = probabilities.clamp(max=0.99), model(roid.augment_images(batch[selected]))
        ratio = -(capped * torch.log(capped / (1 - capped) + 1e-5)).sum(1)[selected]
        both = F.cross_entropy(other, probabilities[selected], reduction="none")
        both = both + F.cross_entropy(logits[selected], other.softmax(1), reduction="none")
        step_optimiser(optimiser, (weight[selected] * (ratio + both / 2)).sum() / len(batch))
        v = 0.9801 * v + q
        b = max((1 - q) / (v + 1 - q), 0.89)
        b = 1 if b > 0.9999 else b
        v = b * v
        for index, parameter in enumerate(weights):
            if name == "cmf":
                hidden[index] = 0.99 * hidden[index] + 0.01 * source[index].data
                hidden[index] = b * hidden[index] + (1 - b) * parameter.data
            parameter.data = 0.99 * parameter.data + 0.01 * hidden[index]
        smooth = max(1 / len(batch), 1 / K) / probabilities.mean(0).max()
        expected.append(K * logits * (probabilities.mean(0) + smooth) / (1 + smooth * K))
    assert_matches_reference(adapt(network, name, **SGD), expected)


@pytest.mark.parametrize("width", [100, 19_200, 200_000])
def test_cmf_filter(width):
    """Few weights make it inert, as in the test above. The most reach its lower limit on b."""
    adapter, rng = adapt(nn.LayerNorm(width), "cmf"), np.random.default_rng(0)
    adapter.start_stream(torch.rand(2, 1, 1, width), Stream(batch_size=2))
    w = h = source = np.repeat([1.0, 0.0], width)
    v, q = 0, 0.005 * 2 * width / 38400
    for _ in range(12):
        w = w + rng.random(2 * width)
        adapter.assign_vector(torch.tensor(w).float())
        adapter.ensemble_weights()
        h, v = 0.99 * h + 0.01 * source, 0.9801 * v + q
        b = max((1 - q) / (v + 1 - q), 0.89)
        b = 1 if b > 0.9999 else b
        h, v = b * h + (1 - b) * w, b * v
        w = 0.99 * w + 0.01 * h
    np.testing.assert_allclose(adapter.hidden, h, atol=1e-5)
    np.testing.assert_allclose(torch.cat(adapter.weights).detach(), w, atol=1e-5)


def build_projected_reference(network, projection_rate):
    """The feature extractor, the head, P, and the optimiser of P and the norm layers."""
    model, _, optimiser = build_reference(network)
    projection = nn.Linear(1024, 1024, bias=False)
    nn.init.eye_(projection.weight)
    optimiser.add_param_group({"params": projection.weight, "lr": projection_rate})
    return model[:-1], model[-1], projection, optimiser


def compute_divergences(first, second):
    log_first, log_second = F.log_softmax(first, 1), F.log_softmax(second, 1)
    return F.kl_div(log_second, log_first, reduction="none", log_target=True).sum(1)


def test_zerosiam(network):
    (body, head, projection, optimiser), expected = build_projected_reference(network, 1e-4), []
    for batch in BATCHES:
        z = body(batch)
        online, target = head(projection(z)), head(z).detach()
        expected.append(target)
        alignment = compute_divergences(online, target) + compute_divergences(target, online)
        step_optimiser(optimiser, (compute_entropies(online) + alignment).mean())
    assert_matches_reference(adapt(network, "zerosiam", rate=RATE, projection_rate=1e-4), expected)


def mask_spectrum(x, probability):
    """In NumPy, on the centred spectrum. It draws one number for each conjugate pair."""
    centre, radius = x.shape[2] // 2, x.shape[2] // 10
    square = list(product(range(-radius, radius + 1), repeat=2))
    draws = torch.rand(len(x), 3, len(square) // 2 + 1).numpy()
    spectrum = np.fft.fftshift(np.fft.fft2(x.numpy()), (2, 3))
    amplitude, phase = np.abs(spectrum), np.angle(spectrum)
    for (u, v), draw in zip(square, draws.transpose(2, 0, 1), strict=False):
        amplitude[draw < probability, centre + u, centre + v] = 0
        amplitude[draw < probability, centre - u, centre - v] = 0
    masked = np.fft.ifft2(np.fft.ifftshift(amplitude * np.exp(1j * phase), (2, 3)))
    assert np.abs(masked.imag).max() < 1e-4
    return torch.tensor(masked.real, dtype=torch.float32)


def test_spa(network):
    """The images are enlarged to 32 pixels, so that they have four patches."""
    (body, head, projection, optimiser), expected = build_projected_reference(network, 1e-4), []
    a = torch.full((2, 2), 0.3**0.5, requires_grad=True)
    velocity, batches = 0, [F.interpolate(batch, 32) for batch in BATCHES[:3]]
    torch.manual_seed(0)
    for batch in batches:
        expected.append(clean := head(body(F.avg_pool2d(batch, 2))).detach())
        x, fractions = (batch - 0.45) / 0.225, torch.kron(a**2, torch.ones(16, 16))
        masked = mask_spectrum(x, 0.2)
        noisy = ((1 - fractions) * x + fractions * torch.randn(x.shape)).clip(x.min(), x.max())
        loss, a.grad = 0, None
        for view in (masked, noisy):
            logits = head(projection(body(F.avg_pool2d(0.225 * view + 0.45, 2))))
            is_weaker = clean.softmax(1).max(1).values > logits.softmax(1).max(1).values
            loss = loss + compute_divergences(clean[is_weaker], logits[is_weaker]).mean()
        step_optimiser(optimiser, loss)
        velocity = 0.9 * velocity + a.grad
        a.data += velocity
        a.data *= 0.3**0.5 / a.data.square().mean().sqrt()
    options = {"projection_rate": 1e-4, "mask_probability": 0.2, "noise_fraction": 0.3}
    adapter = adapt(nn.Sequential(nn.AvgPool2d(2), network), "spa", rate=RATE, **options)
    assert_matches_reference(adapter, expected, batches)
    adapter.reset()
    torch.manual_seed(0)
    adapter.predict_batches(torch.cat(batches), 32)
    torch.testing.assert_close(adapter.amplitudes, a, atol=1e-3, rtol=0)


@pytest.mark.parametrize("momentum", [None, 0.1])
@torch.no_grad()
def test_neo(momentum, network):
    seen, mean, expected = [], 0, []
    for batch in BATCHES:
        seen.append(z := network[:-1](batch))
        mean = 0.9 * mean + 0.1 * z.mean(0) if momentum else torch.cat(seen).mean(0)
        expected.append(network[-1](z - mean))
    assert_matches_reference(adapt(network, "neo", momentum=momentum), expected)


@torch.no_grad()
def test_lame(network):
    z = network[:-1](BATCHES[0]).double().numpy()
    distances = squareform(pdist(z / np.linalg.norm(z, axis=1, keepdims=True)))
    kernel = np.exp(-(distances**2) / (2 * np.sort(distances)[:, 4].mean() ** 2))
    expected = p = network(BATCHES[0]).double().softmax(1).numpy()
    for _ in range(100):
        expected = softmax(np.log(p) + kernel @ expected, axis=1)
    actual = adapt(network, "lame")(BATCHES[0]).softmax(1).numpy()
    assert np.abs(actual - expected).max() < 1e-4 < 0.1 < np.abs(actual - p).max()


def test_diverging_adapter_raises(network):
    with pytest.raises(UserError, match="not numbers"):
        predict_logits(Tent(network, "sgd", 1e38), HAZY.images[:200], Stream(batch_size=16))


@given(st.lists(st.integers(2, 90), min_size=1, max_size=3), st.integers(2, 70),
       st.sampled_from([None, "continual", "mixed"]), st.booleans())  # fmt: skip
def test_stream_yields_each_image_once_and_resets_at_boundaries(sizes, n, across, shuffle):
    labels = [np.arange(size) % 3 for size in sizes]
    steps = schedule_steps(
        labels, Stream(batch_size=n, shuffle=shuffle, across=across), 0, 1, min_batch_size=2
    )
    rows, owner = np.concatenate([step.rows for step in steps]), np.repeat(range(len(sizes)), sizes)
    assert sorted(rows) == list(range(sum(sizes)))
    assert all(
        2 <= step.batch_size <= n + 1 and len(step.rows) % step.batch_size == 0 for step in steps
    )
    assert sum(step.resets for step in steps) == (1 if across else len(sizes))
    if across != "mixed":
        assert owner[rows].tolist() == owner.tolist()
        in_order = np.concatenate(labels)[rows].tolist() == [
            x for set_labels in labels for x in sorted(set_labels)
        ]
        assert in_order or shuffle


def test_mixed_stream_interleaves_sets():
    (step, *_) = schedule_steps([np.zeros(64)] * 2, Stream(batch_size=64, across="mixed"), 0, 1)
    assert 16 < (step.rows < 64).sum() < 48


class Learning(Adapter):
    """A user's adapter with every kind of state that `reset` restores."""

    def __init__(self, network):
        super().__init__(network)
        self.register_buffer("offset", torch.zeros(()), persistent=False)
        self.optimisers = [torch.optim.SGD(self.parameters(), 0.5, momentum=0.9)]

    def forward(self, images):
        logits = self.network(images) + self.offset
        logits.square().mean().backward()
        self.optimisers[0].step()
        self.optimisers[0].param_groups[0]["lr"] /= 2
        self.offset = self.offset + 1
        return logits.detach()


@pytest.mark.parametrize("entry_point", ["__call__", "forward"])
def test_first_reset_restores_the_state_from_before_the_first_batch(entry_point):
    torch.manual_seed(0)
    adapter, images = Learning(nn.Linear(3, 2)), torch.rand(4, 3)
    expected = [getattr(adapter, entry_point)(images) for _ in range(3)]
    adapter.reset()
    assert torch.equal(torch.stack([adapter(images) for _ in range(3)]), torch.stack(expected))
    assert not torch.equal(expected[0], expected[1])


class Counting(Adapter):
    """Its state is in no buffer, so no checkpoint holds it."""

    def reset(self):
        self.seen = 0

    def forward(self, images):
        self.seen += len(images)
        return self.network(images) + self.seen


@pytest.mark.parametrize("across", [None, "continual"])
@pytest.mark.parametrize(
    "name", ["tent", "eata", "sar", "roid", "cmf", "zerosiam", "spa", "neo", "lame", "own"]
)
def test_scoring_resumes_exactly(name, across, tmp_path):
    def score_stream(directory_name, stop=False):
        torch.manual_seed(0)
        layers = [nn.Flatten(), nn.Linear(768, K), nn.BatchNorm1d(K), nn.Linear(K, K)]
        layers[2].weight.data *= 12
        network, adam = nn.Sequential(*layers), {"optimiser": "adam", "rate": 0.01}
        adapter = {
            "tent": lambda: Tent(network, **adam),
            "eata": lambda: Eata(network, 0, 0.5, **adam),
            "sar": lambda: Sar(network, 0.05, 0, **SGD),
            "roid": lambda: roid.Roid(network, **SGD),
            "own": lambda: Counting(network),
        }.get(name, lambda: adapt(network, name))()
        watched = type("Watched", (), {"step": staticmethod(adapter.predict_batches)})
        add_step_hook(5 if stop else 0, watched, send_sigterm)
        adapter.predict_batches = watched.step
        sets = {"a": HAZY[:2800:15], "b": HAZY[1:2800:11]}
        stream = Stream(batch_size=64, across=across)
        actual = score_sets(adapter, sets, stream, 0, Engine(), True, tmp_path / directory_name, 9)
        return np.concatenate([actual["logits_a"], actual["logits_b"]])

    with pytest.raises(UserError, match="Stopped after step 5"):
        score_stream("broken", stop=True)
    assert np.array_equal(score_stream("broken"), score_stream("whole"))


def test_summary_preserves_scores_of_logits():
    logits, labels = np.random.default_rng(0).normal(0, 3, (42, K)).astype("f4"), SIGNS.labels
    summary = summarise_logits(torch.tensor(logits), torch.tensor(labels)).numpy()
    assert Outcomes.from_summary(summary, labels).compute_scores(15) == pytest.approx(
        Outcomes.from_logits(logits, labels).compute_scores(15)
    )


def test_accumulated_statistics_approximate_full_batch(monkeypatch):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(1568, K)]
    network, whole = nn.Sequential(*layers, nn.BatchNorm1d(K)), Stream(batch_size=None)
    exact = predict_logits(BatchNorm(network, 16), HAZY.images, whole)
    monkeypatch.setattr("weatherproof.evaluation.inference.ADAPTED_PIXELS", 256 * 16**2)
    pooled = predict_logits(BatchNorm(network, 16), HAZY.images, whole)
    batched = predict_logits(BatchNorm(network, 16), HAZY.images, Stream(batch_size=64))
    assert 0 < np.abs(pooled - exact).mean() < np.abs(batched - exact).mean() / 5
