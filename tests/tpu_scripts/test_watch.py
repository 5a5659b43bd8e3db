def test_a_preempted_slice_is_recreated_with_the_code_as_launched(cloud, api):
    (cloud.work / "reward.py").write_text("as launched")
    cloud.launch(api, "--spot")
    cloud.until_started(2)
    (cloud.work / "reward.py").write_text("edited since")
    watch = cloud.spawn("watch", "demo", "--delete")
    cloud.preempt()
    cloud.until_started(4)
    for home in cloud.homes():
        assert (home / "reasonjax-job/project/reward.py").read_text() == "as launched"
    cloud.end_job(0, 0)
    output = cloud.result(watch)
    assert "preempted. Restart 1 of 5" in output and "demo: finished" in output
    assert cloud.resources() == []


def test_restarts_are_bounded(cloud):
    cloud.launch("--tpu=v6e-8", "--spot")
    cloud.new_slices_go("FAILED")
    cloud.preempt()
    output = cloud.run("watch", "demo", "--restarts=2", status=1)
    assert "Giving up" in output and "costs money" in output
    assert len(cloud.calls("create")) == 3


def test_a_crash_is_shown_and_not_restarted(cloud):
    cloud.launch("--spot")
    cloud.until_started(2)
    cloud.end_job(3)
    assert "Host 0 exited with 3:\nhello from host 0" in cloud.run("watch", "demo", status=1)
    assert cloud.lines("saved") == ["1"]
    assert "crashed" in cloud.run("watch", "demo", status=1)  # though host 1 now looks preempted
    assert len(cloud.lines("started")) == 2


def test_a_failure_just_before_the_cloud_reports_preemption_is_not_a_crash(cloud):
    cloud.end_job(134)
    cloud.launch("--tpu=v6e-8", "--spot")
    cloud.until(lambda: "crashed" in cloud.run("status", "demo"))
    cloud.end_job(0)
    cloud.set_states(*["ACTIVE"] * 4, "SUSPENDING", "SUSPENDED")
    output = cloud.run("watch", "demo")
    assert "preempted. Restart 1" in output and "demo: finished" in output


def test_after_a_reboot_the_job_restarts_on_the_same_slice(cloud):
    cloud.launch()
    cloud.until_started(2)
    cloud.power_off(cloud.homes()[0])
    watch = cloud.spawn("watch", "demo")
    cloud.until_started(4)
    cloud.end_job(0, 0)
    assert "interrupted. Restart 1" in cloud.result(watch)
    assert len(cloud.calls("create")) == 1


def test_a_stopped_job_stays_stopped(cloud):
    cloud.launch("--tpu=v6e-8", "--spot")
    cloud.until_started(1)
    calls = len(cloud.lines("calls"))
    watch = cloud.spawn("watch", "demo", "--delete")
    cloud.until(lambda: len(cloud.lines("calls")) > calls)
    assert "watched already" in cloud.run("watch", "demo", status=2)
    cloud.run("stop", "demo")
    assert "demo: stopped" in cloud.result(watch)
    cloud.preempt()
    assert "demo: stopped" in cloud.run("watch", "demo")
    assert len(cloud.calls("create")) == len(cloud.resources()) == 1


def test_delete_ends_a_watcher_that_is_waiting_for_a_new_slice(cloud):
    cloud.launch("--tpu=v6e-8", "--spot")
    cloud.new_slices_go("WAITING_FOR_RESOURCES")
    cloud.preempt()
    watch = cloud.spawn("watch", "demo")
    cloud.until(lambda: len(cloud.calls("create")) == 2)
    cloud.run("delete", "demo")
    assert "demo: stopped" in cloud.result(watch)
    assert cloud.resources() == []


def test_an_outage_or_a_slice_deleted_by_hand_is_not_a_preemption(cloud):
    cloud.launch("--tpu=v6e-8", "--spot")
    cloud.fail("describe")
    assert "Quota exceeded" in cloud.run("watch", "demo", status=1)
    cloud.fail()
    cloud.resources()[0].unlink()
    assert "does not exist" in cloud.run("watch", "demo", status=1)
    assert len(cloud.calls("create")) == 1
