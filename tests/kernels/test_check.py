import jax
import jax.numpy as jnp
import pytest

from reasonjax.errors import UserError
from reasonjax.kernels import check
from reasonjax.sharding.layout import Layout


@pytest.fixture
def mock_kernels(monkeypatch):
    """Replace every kernel with a cheap function whose implementations agree."""
    monkeypatch.setattr(check, "token_stats", lambda hidden, head, *_, **options: hidden @ head[0])
    monkeypatch.setattr(check, "UNROUNDED", check.ROUNDED)  # the mock returns bfloat16
    monkeypatch.setattr(check, "tree_attention", lambda q, k, v, *_, **o: q + (k + v)[:, :, :1])
    monkeypatch.setattr(check, "paged_attention", lambda query, *_, **options: query)


def refused(x):
    raise RuntimeError("Mosaic failed to compile\nthe kernel")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: 1.1 * x, "values differ"),
        (lambda x: 2 * x - jax.lax.stop_gradient(x), "gradients differ"),
        (lambda x: x.at[0].set(jnp.nan), "NaN"),
        (refused, "Mosaic failed to compile the kernel"),
    ],
)
def test_a_faulty_kernel_is_named_with_a_remedy(monkeypatch, mock_kernels, fault, message):
    def attention(query, key, value, *_, implementation, **options):
        mixed = query + (key + value)[:, :, :1]
        return fault(mixed) if implementation == "pallas" else mixed

    monkeypatch.setattr(check, "tree_attention", attention)
    with pytest.raises(UserError, match=f"pallas attention .*{message}.*\n.*--kernels xla"):
        check.require_working_kernels("pallas")
    check.require_working_kernels("auto")  # XLA here, which has no fault


@pytest.mark.parametrize(("faulty", "remedy"), [({"auto"}, "xla"), ({"auto", "xla"}, "reference")])
def test_auto_is_checked_through_its_own_dispatch(monkeypatch, mock_kernels, faulty, remedy):
    def attend(query, *_, implementation, **options):
        return 1.1 * query if implementation in faulty else query

    monkeypatch.setattr(check, "paged_attention", attend)
    with pytest.raises(UserError, match=f"auto paged decode .*values differ.*\n.*kernels {remedy}"):
        check.require_working_kernels("auto")


@pytest.mark.slow
def test_the_check_stays_on_one_device_under_a_mesh(monkeypatch):
    sizes = []
    real = check.token_stats

    def spy(*arrays, **options):
        sizes.append(jax.sharding.get_abstract_mesh().size)
        return real(*arrays, **options)

    monkeypatch.setattr(check, "token_stats", spy)
    with jax.set_mesh(Layout(fsdp=4, tensor=2).mesh()):
        check.require_working_kernels("auto")
    assert set(sizes) == {1}
