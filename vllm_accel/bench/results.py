"""What a run found, and the file that holds it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from vllm_accel.bench.sides import Role, Variant
from vllm_accel.errors import AccelError

VERSION = 1


class Cell(BaseModel):
    """One engine at one load."""

    load: int
    tokens_per_s: float = Field(gt=0)
    # Tokens that a request got from a round, as counted.
    acceptance: float
    acceptance_by_category: dict[str, float] = {}
    # Shapes only. `spread` is the range of the turns' speeds, relative to the cell's.
    round_ms: float | None = None
    mean_round_ms: float | None = None
    spread: float | None = None
    rounds: int | None = None
    context: float | None = None
    # Steady rounds by the drafts that they verified for each request.
    depths: dict[int, int] = {}
    # Ours only: the steps that took the round graph, and why the others did not.
    round_share: float | None = None
    fallbacks: dict[str, int] = {}


class Phase(BaseModel):
    """A stretch of a swinging load. Prefills count."""

    load: int
    tokens_per_s: float = Field(gt=0)
    # The depth that it ended with, and the time from its start until that depth held.
    depth: int
    settled_s: float
    # For each step: seconds since the phase began, requests, and drafts of them all.
    trace: list[tuple[float, int, int]]


class Reply(BaseModel):
    load: int
    # The prompt's line in its file.
    line: int
    text: str
    tokens: int
    token_ids: list[int]
    # Kept only until the reply is checked.
    prompt_token_ids: list[int] = []
    gap: float | None = None


class SideResult(BaseModel):
    name: str
    role: Role
    depth: int
    auto: bool = False
    variant: Variant = ""
    wave: int | None = None
    command: list[str] = []
    # The variables that were added to the caller's.
    environment: dict[str, str] = {}
    log: str
    error: str | None = None
    startup_s: float | None = None
    # vLLM logs the fall in the whole device's free memory, other engines' share included.
    logged_graph_gib: float | None = None
    # What the device got back when this engine alone was stopped.
    memory_gib: float | None = None
    # The last `accel_report`.
    report: dict[str, Any] | None = None
    cells: list[Cell] = []
    swing: list[Phase] = []
    replies: list[Reply] = []

    def cell(self, load: int) -> Cell | None:
        return next((cell for cell in self.cells if cell.load == load), None)


class SuiteResult(BaseModel):
    name: str
    model: str
    method: str
    loads: list[int]
    # The imposed rates. Empty for a real pair.
    acceptance: list[float] = []
    prompts: int = 0
    tokens: int
    # Why the replies could not be checked.
    check_error: str | None = None
    sides: list[SideResult]


class DeviceInfo(BaseModel):
    kind: str
    name: str
    memory_gib: float
    simulated: bool


class Run(BaseModel):
    """One command on one device. No ratio reaches across runs."""

    started: str
    command: list[str]
    device: DeviceInfo
    cores: int
    versions: dict[str, str]
    tie_margin: float
    suites: list[SuiteResult]


def to_json(runs: Sequence[Run]) -> str:
    document = {"version": VERSION, "runs": [run.model_dump() for run in runs]}
    return json.dumps(document) + "\n"


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """The runs of several files, each once."""
    runs: list[Run] = []
    for path in paths:
        try:
            document = json.loads(path.read_bytes())
            if document["version"] != VERSION:
                raise AccelError(
                    f"{path} has format version {document['version']}, and this vllm-accel reads "
                    f"{VERSION}. Render it with the release that wrote it."
                )
            found = [Run.model_validate(run) for run in document["runs"]]
        except OSError as error:
            raise AccelError(f"{path} cannot be read: {error.strerror}.") from error
        except (KeyError, TypeError, ValueError, ValidationError) as error:
            raise AccelError(
                f"{path} is damaged, or is not a results.json of `vllm-accel bench`. Give the "
                "file that a run wrote."
            ) from error
        runs += [run for run in found if run not in runs]
    return runs
