"""The rating models by name. Adding one here registers it with the CLI and the contract tests."""

from engine.models.base import Model
from engine.models.baselines.bias import Bias
from engine.models.baselines.item_knn import ItemKnn
from engine.models.baselines.mf import Mf
from engine.models.bayesian.hybrid.model import Hybrid
from engine.models.bayesian.matchbox import Matchbox
from engine.models.neural.autoencoder import Autoencoder
from engine.models.neural.dnn import Dnn
from engine.models.neural.two_step import TwoStep, TwoStepPaper
from engine.models.neural.vae import Vae
from engine.training.registry import Registry

MODELS = Registry(
    "model", Model, [Hybrid, Matchbox, TwoStep, TwoStepPaper, Dnn, Vae, Autoencoder, Mf, ItemKnn, Bias]
)
DEFAULT_MODEL = Hybrid.name
