"""Train language models to reason, in JAX, on TPUs."""
