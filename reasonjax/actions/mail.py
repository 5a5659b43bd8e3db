"""Send Email. A message leaves the machine only when a person has seen it and said yes."""

import ipaddress
import os
import re
import smtplib
import ssl
import urllib.parse
import uuid
from collections.abc import Callable
from email.message import EmailMessage
from email.utils import formatdate
from pathlib import Path
from typing import Annotated

from reasonjax.actions.action import Action, ActionError, from_function
from reasonjax.actions.settings import LiveActionSettings
from reasonjax.errors import UserError

type Confirm = Callable[[str], bool]  # is shown the whole message

_ADDRESS = re.compile(r"[\w.+'-]+@[\w-]+(?:\.[\w-]+)*", re.ASCII)


def mailer(deliver: Callable[[EmailMessage], str], pace: str) -> Action:
    def send_email(to: Annotated[str, "one address"], subject: str, body: str) -> str:
        """Send an email for the user. Raises: the address is not valid."""
        if not _ADDRESS.fullmatch(to):
            raise ActionError("to must be one address, such as name@example.org.")
        if "=?" in subject:  # it would be decoded, and could then start another header
            raise ActionError('write the subject as plain text, without "=?".')
        message = EmailMessage()
        message["To"], message["Subject"] = to, " ".join(subject.split())
        message.set_content(body)
        return deliver(message)

    return from_function(send_email, name="Send Email", pace=pace)


PRETENDED = mailer(lambda message: "Sent.", "instant")  # in training and evaluation


def live_mailer(settings: LiveActionSettings, confirm: Confirm) -> Action:
    server = _server(settings)

    def deliver(message: EmailMessage) -> str:
        message["Date"] = formatdate(localtime=True)
        if settings.sender:
            message["From"] = settings.sender
        shown = f"To: {message['To']}\nSubject: {message['Subject']}\n\n{message.get_content()}"
        failure = ""
        if server and confirm(shown):
            try:
                _send(message, server, settings.action_seconds)
                return "Sent."
            except OSError as error:
                failure = f"Error: the mail server failed ({error}). "
        outbox = Path(settings.outbox).expanduser()
        outbox.mkdir(mode=0o700, parents=True, exist_ok=True)
        (outbox / f"{uuid.uuid4().hex}.eml").write_bytes(message.as_bytes())
        return f"{failure}It was not sent. It is in the outbox, for the user to send."

    return mailer(deliver, "waits")


def _server(settings: LiveActionSettings) -> tuple[str, str, int] | None:
    if not settings.smtp:
        return None
    try:
        url = urllib.parse.urlsplit(settings.smtp)
        port = url.port or {"smtp": 587, "smtps": 465}[url.scheme]
    except (KeyError, ValueError):
        port = 0
    if not port or url.scheme not in ("smtp", "smtps") or not url.hostname or url.username:
        raise UserError(
            "--smtp must be smtp://HOST:PORT or smtps://HOST:PORT, with no login in it."
        )
    if not _ADDRESS.fullmatch(settings.sender or ""):
        raise UserError("--smtp needs a --sender, such as me@example.org.")
    return url.scheme, url.hostname, port


def _send(message: EmailMessage, server: tuple[str, str, int], seconds: float) -> None:
    """Encrypted, unless the server is on this machine."""
    (scheme, host, port), secure = server, ssl.create_default_context()
    if scheme == "smtps":
        client: smtplib.SMTP = smtplib.SMTP_SSL(
            host, port, "localhost", timeout=seconds, context=secure
        )
    else:
        client = smtplib.SMTP(host, port, "localhost", timeout=seconds)
    with client:
        if scheme == "smtp" and not _is_loopback(host):
            client.starttls(context=secure)
        if user := os.environ.get("REASONJAX_SMTP_USER"):
            client.login(user, os.environ.get("REASONJAX_SMTP_PASSWORD", ""))
        client.send_message(message)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
