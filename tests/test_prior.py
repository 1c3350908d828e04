"""Choosing N on held-out corruptions."""

import pytest
import torch

from support import SIGNS, SNOWY, create_tiny_config, make_trainer, send_sigterm
from weatherproof import adapted
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.errors import UserError
from weatherproof.evaluation import prior
from weatherproof.evaluation.model import Model
from weatherproof.schema.jobs import PRIORS


def test_interrupted_search_resumes_and_returns_mean_errors(tmp_path, monkeypatch):
    network, calls, predict = make_trainer("vanilla", "cnn-bn")[0].network, [], prior.predict_logits
    model = Model(network, SIGNS.classes, 0, None, create_tiny_config().compute)

    def predict_and_terminate(*arguments):
        calls.append(None)
        if len(calls) == 3:
            send_sigterm()
        return predict(*arguments)

    def compute_error(value, images):
        with torch.no_grad():
            predictions = (
                adapted(network, value)(convert_to_tensor(images.images)).argmax(1).numpy()
            )
        return 100 * (predictions != images.labels).mean()

    monkeypatch.setattr(prior, "predict_logits", predict_and_terminate)
    with pytest.raises(UserError, match="Stopped after step 3"):
        prior.compute_errors_by_prior(model, [SIGNS, SNOWY], 64, tmp_path, 9)
    errors = prior.compute_errors_by_prior(model, [SIGNS, SNOWY], 64, tmp_path, 9)
    assert len(calls) == 2 * len(PRIORS)
    assert errors == pytest.approx(
        {value: (compute_error(value, SIGNS) + compute_error(value, SNOWY)) / 2 for value in PRIORS}
    )
