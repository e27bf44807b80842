import json

import pytest

from vllm_accel.bench.bars import bars
from vllm_accel.bench.plot import draw
from vllm_accel.bench.results import Cell, DeviceInfo, Phase, Run, SideResult, SuiteResult, to_json
from vllm_accel.bench.table import render
from vllm_accel.cli.main import main


def side(name, speed, acceptance=2, **fields):
    role = "ours" if "ours" in name else "default" if "default" in name else "tuned"
    _, kind, variant = [*name.split("-"), ""][:3]
    depth = {"plain": 0, "default": 3, "auto": 7}.get(kind, kind[1:])
    by_category = {"rag": acceptance, "qa": 2}
    cell = {"acceptance": acceptance, "acceptance_by_category": by_category}
    cells = [Cell(load=1, tokens_per_s=speed, **cell)] if speed else []
    fields = {
        "auto": kind == "auto",
        "variant": variant,
        "wave": 1,
        "startup_s": 100,
        "memory_gib": 20,
        **fields,
    }
    return SideResult(name=name, role=role, depth=depth, log="x.log", cells=cells, **fields)


def run_of(name, *sides, simulated=False):
    rates = [] if name == "pair" else [0.5]
    suite = SuiteResult(
        name=name, model="m", method="mtp", loads=[1], acceptance=rates, tokens=8, sides=sides
    )
    device = DeviceInfo(kind="cuda", name="card", memory_gib=80, simulated=simulated)
    return Run(
        started="now", command=[], device=device, cores=2, versions={}, tie_margin=1, suites=[suite]
    )


def verdicts(name, *sides):
    run = run_of(name, *sides)
    return [bar.verdict for bar in bars(run, run.suites[0])]


@pytest.mark.parametrize(
    ("suite", "speeds", "verdict"),
    [
        ("pair", {"stock-plain": 100, "stock-k3": 90, "ours-k3": 150}, "met"),
        ("pair", {"stock-plain": 101, "stock-k3": 90, "ours-k3": 150, "ours-plain": 999}, "missed"),
        ("pair", {"stock-plain": 0, "stock-k3": 90, "ours-k3": 150}, "incomplete"),
        ("pair", {"stock-k3": 90, "ours-k3": 150}, "incomplete"),
        ("llama-1b", {"stock-k3": 90, "stock-k5": 101, "ours-k3": 150}, "missed"),
        ("llama-8b", {"stock-k3": 100, "ours-k3": 98, "stock-k5": 200, "ours-k5": 300}, "met"),
        ("llama-8b", {"stock-k3": 100, "ours-k3": 97, "stock-k5": 0, "ours-k5": 300}, "missed"),
        ("llama-8b", {"stock-k3": 100, "ours-k3": 99, "stock-k5": 9, "ours-k5": 0}, "incomplete"),
        ("llama-8b", {"stock-plain": 50, "stock-k3": 100, "ours-auto": 97}, "met"),
        ("llama-8b", {"stock-plain": 101, "stock-k3": 50, "ours-auto": 97}, "missed"),
        ("llama-8b", {"stock-k3": 100, "ours-auto": 200}, "incomplete"),
        ("llama-8b", {"stock-plain": 100, "stock-k3": 200, "ours-auto-low": 95}, "met"),
        ("pair", {"stock-plain": 100, "stock-k3": 90, "ours-auto-all": 199}, "missed"),
        ("qwen3.5-9b", {"stock-default": 100, "ours-k3": 200}, "incomplete"),
    ],
)
def test_speed_bar(suite, speeds, verdict):
    assert verdicts(suite, *(side(*item) for item in speeds.items()))[0] == verdict


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ({"startup_s": 125, "memory_gib": 21}, ["met", "met"]),
        ({"startup_s": 126, "memory_gib": 21.1}, ["missed", "missed"]),
        ({"wave": 2, "memory_gib": None}, ["incomplete", "incomplete"]),
    ],
)
def test_start_up_and_memory_bars(ours, expected):
    assert verdicts("own", side("stock-k3", 1), side("ours-k3", 1, **ours)) == expected


def test_lean_shape_is_charged_the_acceptance_lost_on_the_pair():
    shape = run_of("llama-8b", side("stock-k3", 100), side("ours-k3-lean", 120))
    pair = run_of("pair", side("ours-k3", 1), side("ours-k3-lean", 1, acceptance=1.8))

    def bar(runs, words):
        return next(line for line in render(runs).splitlines() if words in line)

    assert "1.200×" in (alone := bar([shape], "1.12×")) and "incomplete" in alone
    assert "1.080×" in (charged := bar([shape, pair], "1.12×")) and "missed" in charged
    assert "0.900× at worst (ours-k3-lean, rag)" in bar([pair], "With lean")


def test_swing_bars():
    def swing(low, high, settled):
        phase = {"depth": 1, "settled_s": settled, "trace": []}
        return [Phase(load=1, tokens_per_s=speed, **phase) for speed in (low, high, low, high)]

    fixed = side("stock-k3", 1, swing=swing(5, 100, 0))
    ahead, behind = swing(9, 99, 1.9), swing(9, 90, 2.1)
    assert verdicts("llama-8b", fixed, side("ours-auto", 1, swing=ahead))[2:] == ["met"] * 2
    assert verdicts("llama-8b", fixed, side("ours-auto", 1, swing=behind))[2:] == ["missed"] * 2


def test_merged_runs_keep_their_own_ratios(tmp_path, capsys):
    for name, stock, ours in (("a", 100, 200), ("b", 400, 1200)):
        run = run_of("llama-8b", side("stock-k3", stock), side("ours-k3", ours))
        (tmp_path / name).write_text(to_json([run]))
    files = [str(tmp_path / name) for name in "aba"]
    assert main(["bench", "--report", *files, "-o", str(tmp_path)]) == 0
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()]
    assert [row[4].strip() for row in rows if row[2:] and "ours" in row[2] and row[6:]] == [
        "2.000",
        "3.000",
    ]
    assert len(json.loads((tmp_path / "results.json").read_text())["runs"]) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"version": 2}', "format version 2"), ("{", "damaged"), ("[]", "damaged")]
    + [('{"version": 1, "runs": [{}]}', "damaged")],
)
def test_foreign_file_is_refused(tmp_path, capsys, text, message):
    (tmp_path / "a.json").write_text(text)
    assert main(["bench", "--report", str(tmp_path / "a.json"), "-o", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err


def test_names_and_errors_stay_text(tmp_path):
    run = run_of(r"$\bad$", side("ours-k3", 1), side("ours-k5", 0, error="<b>a|b</b>\n# c"))
    assert r"\<b\>a\|b\</b\> # c" in render([run])
    draw([run], tmp_path / "plot.png")
    assert (tmp_path / "plot.png").exists()


def test_simulated_speed_is_labelled():
    assert "SIMULATED" in render([run_of("own", side("ours-k3", 1), simulated=True)])
    assert "SIMULATED" not in render([run_of("own", side("ours-k3", 1))])
