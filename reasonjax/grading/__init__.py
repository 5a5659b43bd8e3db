"""Decide whether a response gives the reference answer. Nothing here imports JAX."""

from reasonjax.grading.extract import final_answer
from reasonjax.grading.grader import Grade, grade

__all__ = ["Grade", "final_answer", "grade"]
