"""The self-test's runner and report, over checks that need no device."""

import json

import pytest

from tests.unit import selftest_suite
from vllm_accel.cli import selftest as command
from vllm_accel.cli.main import main
from vllm_accel.errors import AccelError
from vllm_accel.selftest.registry import find_checks
from vllm_accel.selftest.report import Report
from vllm_accel.selftest.runner import run_checks


def results_of(devices=1, only=(), timeout=60):
    results = run_checks(Report(False, devices, []), selftest_suite.suite, only, timeout)
    return {result.name.partition(".")[2]: result for result in results}


def test_a_failure_a_crash_and_a_broken_device_each_cost_one_check():
    results = results_of(only=["first", "wrong", "second", "crashes", "poisons", "third", "absent"])
    assert [result.status for result in results.values()] == [
        *("passed", "failed", "passed", "failed", "failed", "passed", "skipped")
    ]
    assert results["first"].message == results["second"].message, "a new process was needless"
    assert results["wrong"].message == "2 + 2 gave 5."
    assert "said before failing" in results["wrong"].details
    assert "signal 11" in results["crashes"].message
    assert "in crashes" in results["crashes"].details
    assert results["poisons"].message == "RuntimeError: illegal address"


def test_a_hang_is_a_failure_with_a_stack_and_the_rest_go_on():
    results = results_of(only=["hangs", "third"], timeout=2)
    assert "did not end within 2 s" in results["hangs"].message
    assert "in hangs" in results["hangs"].details
    assert results["third"].status == "passed"


def test_a_rank_that_dies_is_named_and_the_ranks_start_again():
    results = results_of(devices=2, only=["rank"])
    assert results["one_rank_dies"].message == "Rank 1: The process ended with status 3."
    assert results["counts_ranks"].message == "2"


def test_collectives_are_skipped_on_one_device():
    assert {result.status for result in results_of(only=["rank"]).values()} == {"skipped"}


def test_a_name_that_matches_nothing_is_refused():
    with pytest.raises(AccelError, match="--only atention: no check"):
        results_of(only=["first", "atention"])


def test_a_module_that_does_not_import_is_one_failed_check(tmp_path, monkeypatch):
    (tmp_path / "some_checks").mkdir()
    (tmp_path / "some_checks" / "broken.py").write_text("import no_such_module")
    monkeypatch.syspath_prepend(tmp_path)
    (check,) = find_checks(["some_checks"])
    assert check.description.name == "broken.import"
    with pytest.raises(ModuleNotFoundError, match="no_such_module"):
        check.run(None)


@pytest.mark.parametrize(("only", "status"), [("first", 0), ("wrong", 1)])
def test_the_command_prints_json_and_exits_with_its_verdict(monkeypatch, capsys, only, status):
    monkeypatch.setattr(command, "device_suite", selftest_suite.suite)
    assert main(["selftest", "--json", "--only", only]) == status
    output = capsys.readouterr()
    report = json.loads(output.out)
    assert (report["version"], report["ok"], report["device"]) == (1, not status, "a test device")
    assert report["installation"][0]["name"] == "versions"
    assert ("This breaks: sums.\n        To avoid it: pass --no-sums." in output.err) == status


def test_a_device_that_does_not_open_is_a_failure(monkeypatch, capsys):
    monkeypatch.setattr(command, "device_suite", selftest_suite.no_device)
    assert main(["selftest"]) == 1
    assert "No device is there." in capsys.readouterr().out
