"""The loss of a verifier with a head.

    loss = the head's cross-entropy  +  lambda * mean of -log pi(text labelled right)

The second term follows Cobbe et al. (2021). A label is one bit, which is too little for a small
model to learn the task from; imitation gives it every token of what the labels call right.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from reasonjax.batch import Batch, Example
from reasonjax.nn.params import Params
from reasonjax.nn.transformer import head_scores, target_stats, term_states
from reasonjax.verifiers import heads


@dataclass(frozen=True)
class VerifierLoss:
    role: str
    imitates: bool = False

    def __call__(
        self, params: Params, _: Params | None, batch: Batch
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        states, share = term_states(params, batch), batch.values["share"]
        of_head = heads.process_loss if self.role == "prm" else heads.outcome_loss
        loss, agrees = of_head(head_scores(params, batch, states), batch.values)
        measures = {"label_loss": share * loss, "label_accuracy": share * agrees}
        if self.imitates:
            loss = jnp.where(share > 0, loss, -target_stats(params, batch, states=states).logprob)
        return loss, measures


def with_imitation(
    labelled: list[Example], imitated: list[Example], weight: float
) -> list[Example]:
    """Both kinds in one batch. They share their tokens, so the trunk runs once.

    Labels count alike, unless they have an `emphasis`. Measures are averaged over all terms, and
    `share` turns that into the labels' average.
    """
    emphases = [np.full(len(one.parent), one.values.get("emphasis", 1.0)) for one in labelled]
    labels, tokens = (sum(len(one.parent) for one in kind) for kind in (labelled, imitated))
    total = sum(emphasis.sum() for emphasis in emphases)
    of_token = dict.fromkeys([*labelled[0].values, "share"], 0.0) | {
        "weight": weight / (tokens or 1)
    }
    examples = []
    for one, emphasis in zip(labelled, emphases, strict=True):
        values = {
            "target": 0,
            "weight": emphasis / total,
            "share": emphasis / total * (labels + tokens),
        }
        examples.append(replace(one, values=one.values | values))
    return examples + [replace(one, values=one.values | of_token) for one in imitated]
