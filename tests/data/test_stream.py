import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasonjax.data.stream import stream
from reasonjax.errors import UserError


@pytest.mark.parametrize("count", [1, 2, 7, 256, 65_537])
def test_an_epoch_has_each_problem_once(count):
    epoch = stream(range(count), batch_size=count, seed=3)
    assert sorted(epoch(0)) == sorted(epoch(5)) == list(range(count))


def test_batches_run_across_the_end_of_an_epoch():
    batch = stream(range(10), batch_size=4, seed=0)
    read = [item for step in range(5) for item in batch(step)]
    assert sorted(read[:10]) == sorted(read[10:]) == list(range(10))


def test_each_seed_and_epoch_has_its_own_order():
    orders = {
        tuple(stream(range(50), batch_size=50, seed=s)(e)) for s in range(3) for e in range(3)
    }
    assert len(orders) == 9


def test_the_step_number_is_the_whole_position():
    whole = stream(range(37), batch_size=5, seed=1)
    batches = [whole(step) for step in range(40)]
    resumed = stream(range(37), batch_size=5, seed=1)
    assert [resumed(step) for step in (33, 2, 34)] == [batches[33], batches[2], batches[34]]


@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 8), st.integers(0, 10**9))
def test_hosts_share_one_global_batch(count, batch_size, hosts, step):
    common = {"problems": range(count), "batch_size": batch_size, "seed": 0}
    shares = [stream(**common, host=host, hosts=hosts)(step) for host in range(hosts)]
    assert [item for share in shares for item in share] == stream(**common)(step)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_no_problems_is_refused():
    with pytest.raises(UserError, match="no problems"):
        stream([], batch_size=1, seed=0)
