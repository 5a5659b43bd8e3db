"""Fused operations. Each has a Pallas TPU kernel, an XLA version and a plain reference."""

from reasonjax.kernels.logprobs import TokenStats, token_kl, token_logprobs, token_stats

__all__ = ["TokenStats", "token_kl", "token_logprobs", "token_stats"]
