"""Servers here are the test's own, on loopback."""

import email
import http.server
import json
import socket
import threading
import urllib.parse

import pytest
from aiosmtpd.controller import Controller
from hypothesis import given
from hypothesis import strategies as st

from reasonjax.actions.load import load_toolbox
from reasonjax.actions.settings import ActionSettings, LiveActionSettings
from reasonjax.errors import UserError
from tests.actions.test_calls import observe

MAIL = "Send Email\nto: ada@example.org\nsubject: Hello\n Bcc: eve@example.org\nbody: One\n Two: 2"


def calculate(expression):
    episode = load_toolbox(ActionSettings(actions=("calculate",))).episode()
    return observe(episode, f"Calculate\nexpression: {expression}")


@pytest.mark.parametrize(
    ("expression", "result"),
    [("12*7", "84"), ("$1,200 / 8", "150"), ("0.1+0.2", "0.3"), ("2^10 % 1000", "24"),
     ("-(1/3)", "-0.3333333333333"), ("9^0.5", "3"), ("10^20 + 0.5", f"{10**20}.5"),
     ("08+1=", "9")],
)  # fmt: skip
def test_calculate(expression, result):
    assert calculate(expression) == result


@pytest.mark.parametrize(
    "expression",
    ["1/0", "9^9^9", "(10^999)^999", "2^4000*2^4000", "abs(1)", "'a'*9", "1e999", "(-8)^0.5",
     "...", "()", "(" * 199 + "1", "1+" * 500 + "1", "0^-1"],
)  # fmt: skip
def test_calculate_runs_nothing_and_is_bounded(expression):
    found = calculate(expression)
    assert found.startswith("Error: ") and "Error: " not in found[7:]


@given(st.text("0123456789+-*/^%(). ", max_size=30))
def test_calculate_explains_whatever_it_cannot_do(expression):
    assert "Error: " not in calculate(expression)[7:]


def test_open_file_stays_inside_its_folder(tmp_path):
    root = tmp_path / "mine"
    (root / "sub").mkdir(parents=True)
    (root / "sub/a.txt").write_text("inside", encoding="utf-8-sig")
    for secret in tmp_path / "secret.txt", root / ".env":
        secret.write_text("secret")
    (root / "link").symlink_to(tmp_path / "secret.txt")
    episode = load_toolbox(ActionSettings(files=str(root))).episode()
    assert observe(episode, "Open file\npath: sub/a.txt") == "inside"
    assert observe(episode, "Open file\npath: .") == "link\nsub/"
    for path in "../secret.txt", tmp_path / "secret.txt", "link", ".env", "../absent":
        assert "out of bounds" in observe(episode, f"Open file\npath: {path}")


def test_search_finds_a_passage_of_a_corpus(tmp_path):
    (tmp_path / "a.txt").write_text("Cats purr. " * 100 + "\n\nOslo is the capital of Norway.")
    episode = load_toolbox(ActionSettings(corpus=str(tmp_path))).episode()
    assert (
        "capital of Norway" in observe(episode, "Search Internet\nquery: norway").split("a.txt")[1]
    )
    assert observe(episode, "Search Internet\nquery: the zebra") == "No results."


def test_search_asks_the_users_server_and_follows_no_redirect():
    asked = []

    class SearXng(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            url = urllib.parse.urlsplit(self.path)
            asked.append((url.path, urllib.parse.parse_qs(url.query)))
            self.send_response(302 if "moved" in self.path else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(
                json.dumps({"results": [{"title": "T", "url": "U", "content": "C"}]}).encode()
            )

    with http.server.HTTPServer(("127.0.0.1", 0), SearXng) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = LiveActionSettings(search_url=f"http://127.0.0.1:{server.server_port}/")
        episode = load_toolbox(settings).episode()
        assert observe(episode, "Search Internet\nquery: a&format=x") == "T (U): C"
        assert "302" in observe(episode, "Search Internet\nquery: moved")
        server.shutdown()
    assert asked[0] == ("/search", {"q": ["a&format=x"], "format": ["json"]}) and len(asked) == 2


@pytest.fixture
def smtp():
    received = []

    class Handler:
        async def handle_DATA(self, server, session, envelope):
            received.append(envelope)
            return "250 OK"

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    controller = Controller(Handler(), "127.0.0.1", port, server_hostname="localhost")
    controller.start()
    yield f"smtp://127.0.0.1:{port}", received
    controller.stop()


def test_mail_is_sent_only_once_it_is_confirmed(smtp, tmp_path):
    (url, received), shown = smtp, []
    settings = LiveActionSettings(smtp=url, sender="me@example.org", outbox=str(tmp_path))
    assert "not sent" in observe(load_toolbox(settings).episode(), MAIL) and not received
    [kept] = tmp_path.glob("*.eml")
    assert email.message_from_bytes(kept.read_bytes()).get_payload() == "One\nTwo: 2\n"

    episode = load_toolbox(settings, lambda text: shown.append(text) is None).episode()
    assert observe(episode, MAIL) == "Sent." and "To: ada@example.org" in shown[0]
    assert [one.rcpt_tos for one in received] == [["ada@example.org"]]
    assert "plain text" in observe(episode, MAIL.replace("Hello", "=?utf-8?q?a=0ABcc:_b?="))
    assert "one address" in observe(episode, MAIL.replace("ada@", "eve@example.org, ada@"))


def test_training_has_no_way_to_send_mail(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(socket, "socket")
    assert observe(load_toolbox(ActionSettings(actions=("email",))).episode(), MAIL) == "Sent."
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "given", [{"search_url": "file:///a"}, {"smtp": "localhost"}, {"smtp": "smtp://localhost"}]
)
def test_a_mistyped_server_is_refused_at_once(given):
    with pytest.raises(UserError, match=r"must be|needs a --sender"):
        load_toolbox(LiveActionSettings(**given))
