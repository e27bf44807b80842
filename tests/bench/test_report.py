import json
from pathlib import Path

import pytest

from vllm_accel.bench.plot import draw
from vllm_accel.bench.results import (
    Cell,
    DeviceInfo,
    Run,
    SideResult,
    SuiteResult,
    read_runs,
    to_json,
)
from vllm_accel.bench.table import render
from vllm_accel.cli.main import main


def side(name, speed, acceptance=2, **fields):
    role = "ours" if "ours" in name else "default" if "default" in name else "tuned"
    _, kind, variant = [*name.split("-"), ""][:3]
    depth = {"plain": 0, "default": 3, "auto": 7, "suffix": 8, "lookup": 7}.get(kind, kind[1:])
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


def column(text, name):
    """The values of one column of the first table, by side."""
    rows = [[c.strip() for c in line.split("|")] for line in text.splitlines() if line[:1] == "|"]
    sides, values = rows[0].index("Side"), rows[0].index(name)
    return {row[sides]: row[values] for row in rows[2:] if len(row) == len(rows[0])}


def test_each_side_is_held_against_the_best_of_stock_with_its_checkpoints():
    run = run_of(
        "pair",
        *(side("stock-plain", 50, drafter=False), side("stock-suffix", 80, drafter=False)),
        *(side("stock-k3", 100), side("ours-k3", 150), side("ours-lookup", 160, drafter=False)),
        *(side("ours-auto", 300), side("ours-auto-bare", 240, base="ours-auto")),
    )
    text = render([run])
    best, base = column(text, "× best stock"), column(text, "× base")
    assert (best["ours-auto"], best["ours-lookup"]) == ("3.000", "2.000")
    assert (base["ours-k3"], base["ours-auto-bare"]) == ("1.500 stock-k3", "0.800 ours-auto")


@pytest.mark.parametrize(
    ("version", "shown"),
    [
        (1, ["2.000 stock-k3", "Swinging load", "Acceptance in", "Round ms"]),
        (2, ["1.272 stock-k3", "logprobs are off", "Valid JSON", "Prompts repeat"]),
    ],
)
def test_a_file_of_an_older_format_opens_whole(tmp_path, capsys, version, shown):
    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        if isinstance(old, list):
            return len(new) == len(old) and all(map(holds, new, old))
        return new == old

    path = Path(__file__).parent / "data" / f"results-{version}.json"
    assert main(["bench", "--report", str(path), "-o", str(tmp_path)]) == 0
    old, new = (json.loads(p.read_text()) for p in (path, tmp_path / "results.json"))
    assert (old["version"], new["version"]) == (version, 3) and holds(new["runs"], old["runs"])
    assert read_runs([path]) == read_runs([tmp_path / "results.json"])
    text = capsys.readouterr().out
    assert all(words in text for words in shown)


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
    [('{"version": 4}', "format version 4"), ("{", "damaged"), ("[]", "damaged")]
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
