"""What the verifier recipes share."""

from reasonjax.supervision.trial import compare
from reasonjax.supervision.work import Results, Solutions, Supervision, supervise

__all__ = ["Results", "Solutions", "Supervision", "compare", "supervise"]
