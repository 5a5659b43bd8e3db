"""The row shapes of a run that trains on its own samples, chosen before the first step."""

import math
from dataclasses import dataclass

from reasonjax.batch import DEFAULT_ROW_LENGTH
from reasonjax.bin_packing import RowShape

_MAX_SHAPE_COUNT = 4
# A shape is halved only if its tokens on a device, times the parameter count, reach this.
# Below it, a run spends less time on padding than it would on another compilation.
_MIN_WORK_TO_HALVE = 2 * 10**9


@dataclass(frozen=True)
class StepLimits:
    """Bounds on the examples of one update. They depend only on a run's settings and data."""

    prompt_count: int
    group_size: int
    max_response_length: int
    mean_prompt_length: int = 128
    max_prompt_length: int = 128

    def plan_row_shapes(
        self, *, row_length: int | None, rows: int, unit: int, work_per_token: int
    ) -> list[RowShape]:
        """Shapes in decreasing order, of which the first holds the longest possible example.

        `rows` is the row count of a micro-batch, and `work_per_token` is the parameter count
        times the rows on each device.
        """

        def round_up(size: int) -> int:
            return math.ceil(size / unit) * unit

        longest = round_up(self.max_prompt_length + self.max_response_length)
        # The default leaves space for a prompt to be shared even by the longest responses.
        limit = row_length or max(DEFAULT_ROW_LENGTH, round_up(longest + self.max_prompt_length))
        samples_per_row = math.ceil(self.prompt_count * self.group_size / rows)
        max_terms = samples_per_row * self.max_response_length
        prompt_tokens = math.ceil(samples_per_row / self.group_size) * self.mean_prompt_length
        lengths = [min(limit, max(longest, round_up(prompt_tokens + max_terms)))]
        if lengths[0] < self.max_prompt_length + self.max_response_length:
            # Only longer examples get these rows, and they should not all pay for the longest.
            oversized = [longest]
            while lengths[0] < (half := round_up(oversized[-1] // 2)) < oversized[-1]:
                if oversized[-1] * work_per_token < _MIN_WORK_TO_HALVE:
                    break
                oversized.append(half)
            lengths = oversized + lengths
        while len(lengths) < _MAX_SHAPE_COUNT:
            half = round_up(lengths[-1] // 2)
            is_useful = 2 * self.mean_prompt_length <= half < lengths[-1]
            if not is_useful or lengths[-1] * work_per_token < _MIN_WORK_TO_HALVE:
                break
            lengths.append(half)
        return [RowShape(length, min(length, round_up(max_terms))) for length in lengths]
