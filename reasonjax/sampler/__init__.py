"""The inference engine, and generation on top of it."""

from reasonjax.sampler.complete import generate
from reasonjax.sampler.config import EngineConfig
from reasonjax.sampler.engine import InferenceEngine, RequestOutput
from reasonjax.sampler.prompts import encode_prompts
from reasonjax.sampler.types import Completion, Sampling

__all__ = [
    "Completion",
    "EngineConfig",
    "InferenceEngine",
    "RequestOutput",
    "Sampling",
    "encode_prompts",
    "generate",
]
