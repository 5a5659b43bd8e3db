"""The transformer: pure functions over a pytree of weights."""
