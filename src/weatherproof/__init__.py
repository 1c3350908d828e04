"""Image classifiers that are robust to natural corruptions.

The names below are the library's stable interface. They load on first use, so that planning a study
never waits for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weatherproof.adaptation.base import Adapter
    from weatherproof.adaptation.batchnorm import BatchNorm, adapted
    from weatherproof.adaptation.cmf import Cmf
    from weatherproof.adaptation.eata import Eata
    from weatherproof.adaptation.factory import adapt
    from weatherproof.adaptation.lame import Lame
    from weatherproof.adaptation.neo import Neo
    from weatherproof.adaptation.roid import Roid
    from weatherproof.adaptation.sar import Sar
    from weatherproof.adaptation.spa import Spa
    from weatherproof.adaptation.tent import Tent
    from weatherproof.adaptation.zerosiam import ZeroSiam
    from weatherproof.deployment.distillation import distil
    from weatherproof.deployment.export import export
    from weatherproof.deployment.labelling import predict
    from weatherproof.deployment.monitoring import monitor
    from weatherproof.deployment.scoring import evaluate
    from weatherproof.deployment.suggestion import suggest
    from weatherproof.evaluation.datasets import predict_dataset, prepare_adapter
    from weatherproof.methods.base import Batch, Method, ModelBased, Toolkit
    from weatherproof.models.features import forward_with_features
    from weatherproof.models.weights import load_classifier
    from weatherproof.training.fitting import fit
    from weatherproof.variation.base import Learner, Variation
    from weatherproof.variation.weights import load_variation

__version__ = "0.4.0"
_MODULES = {
    "adaptation.base": ["Adapter"],
    "deployment.distillation": ["distil"],
    "deployment.export": ["export"],
    "deployment.labelling": ["predict"],
    "deployment.monitoring": ["monitor"],
    "deployment.scoring": ["evaluate"],
    "deployment.suggestion": ["suggest"],
    "adaptation.batchnorm": ["BatchNorm", "adapted"],
    "adaptation.cmf": ["Cmf"],
    "adaptation.eata": ["Eata"],
    "adaptation.factory": ["adapt"],
    "adaptation.lame": ["Lame"],
    "adaptation.neo": ["Neo"],
    "adaptation.roid": ["Roid"],
    "adaptation.sar": ["Sar"],
    "adaptation.spa": ["Spa"],
    "adaptation.tent": ["Tent"],
    "adaptation.zerosiam": ["ZeroSiam"],
    "evaluation.datasets": ["predict_dataset", "prepare_adapter"],
    "models.features": ["forward_with_features"],
    "methods.base": ["Batch", "Method", "ModelBased", "Toolkit"],
    "models.weights": ["load_classifier"],
    "training.fitting": ["fit"],
    "variation.base": ["Learner", "Variation"],
    "variation.weights": ["load_variation"],
}
__all__ = sorted(name for names in _MODULES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"weatherproof.{module}"), name)
    raise AttributeError(f"module 'weatherproof' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
