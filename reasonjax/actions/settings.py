"""Which actions a model is offered."""

from dataclasses import dataclass

from reasonjax.config import require_at_least


@dataclass(frozen=True, kw_only=True)
class ActionSettings:
    """All that training and evaluation take: none of it can reach a network or send mail."""

    actions: tuple[str, ...] = ()
    """calculate, email, a Python file of typed functions, or a JSON file of definitions. May be
    repeated."""
    context: str | None = None
    """A file with the global thinking context, which goes in the system prompt."""
    contexts: str | None = None
    """A folder of local thinking contexts, which the model fetches when it needs one."""
    files: str | None = None
    """Offer Open file, for what is inside this folder."""
    corpus: str | None = None
    """Offer Search Internet, over the text files in this folder."""
    most_calls: int = 8
    """Action calls in one turn."""
    observation_tokens: int = 512
    """A longer observation is cut."""
    action_seconds: float = 10.0
    """After so long, an action's observation is a time-out."""

    @property
    def offers_actions(self) -> bool:
        return bool(self.actions or self.context or self.contexts or self.files or self.corpus)

    def check_limits(self) -> None:
        require_at_least(self, most_calls=0, observation_tokens=8, action_seconds=0.001)


@dataclass(frozen=True, kw_only=True)
class LiveActionSettings(ActionSettings):
    search_url: str | None = None
    """Offer Search Internet, through this SearXNG server, in place of --corpus."""
    smtp: str | None = None
    """Send email through smtp://HOST:PORT or smtps://HOST:PORT, once you confirm each message. Any
    login comes from REASONJAX_SMTP_USER and REASONJAX_SMTP_PASSWORD."""
    sender: str | None = None
    """The address that email comes from."""
    outbox: str = "outbox"
    """The folder for email that is not sent."""
