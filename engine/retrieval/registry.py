"""The retrievers by name. Registering one adds it to the CLI and to the contract tests."""

from engine.retrieval.base import Retriever
from engine.retrieval.implicit_mf import ImplicitMf
from engine.retrieval.popular import Popular
from engine.retrieval.ranker.retriever import SignalRanker
from engine.training.registry import Registry

RETRIEVERS = Registry("retriever", Retriever, [SignalRanker, ImplicitMf, Popular])
DEFAULT_RETRIEVER = SignalRanker.name
