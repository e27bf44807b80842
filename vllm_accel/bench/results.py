"""What a run found, and the file that holds it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from vllm_accel.bench.sides import Role, Variant
from vllm_accel.bench.workloads import STEADY, Case
from vllm_accel.errors import AccelError

# Formats 2 and 3 only added fields, and their defaults describe an older file.
VERSION = 3


class TouchedExperts(BaseModel):
    """Means for one layer in one round, counted after the timed turns."""

    experts: float
    tokens: float


class Cell(BaseModel):
    """One engine under one workload at one load."""

    workload: str = STEADY
    load: int
    tokens_per_s: float = Field(gt=0)
    # Tokens that a request got from a round, as counted.
    acceptance: float
    acceptance_by_category: dict[str, float] = {}
    mean_round_ms: float | None = None
    # The range of the turns' speeds, relative to the cell's.
    spread: float | None = None
    # Only in formats 1 and 2, whose steady cells were timed round by round inside the engine.
    round_ms: float | None = None
    rounds: int | None = None
    context: float | None = None
    # Steps by the number of drafts for each request.
    depths: dict[int, int] = {}
    # Ours only: the share on the fast path of all steps and of those with no prompt, and the
    # reasons for the rest.
    round_share: float | None = None
    fast_path_share: float | None = None
    fallbacks: dict[str, int] = {}
    # The times are medians and 99th percentiles over the requests.
    requests: int | None = None
    tokens: int | None = None
    ttft_ms: float | None = None
    ttft_p99_ms: float | None = None
    tpot_ms: float | None = None
    tpot_p99_ms: float | None = None
    preemptions: int = 0
    repeated_prompts: bool = False
    touched: TouchedExperts | None = None
    # The replies under a JSON schema that finished, and what was wrong with any of them.
    schema_replies: int = 0
    schema_errors: list[str] = []


class Phase(BaseModel):
    """A stretch of a swinging load, in formats 1 and 2. Prefills count."""

    load: int
    tokens_per_s: float = Field(gt=0)
    # The depth that it ended with, and the time from its start until that depth held.
    depth: int
    settled_s: float
    # For each step: seconds since the phase began, requests, and drafts of them all.
    trace: list[tuple[float, int, int]]


class Reply(BaseModel):
    workload: str = STEADY
    load: int
    # The prompt's line in its file.
    line: int
    # The request's sampling settings. Empty means greedy.
    settings: dict[str, Any] = {}
    text: str
    tokens: int
    token_ids: list[int]
    # Kept only until the reply is checked.
    prompt_token_ids: list[int] = []
    logprobs: list[tuple[float, float]] = []
    # In logits: how far the worst token is from one that the fp32 target could have chosen.
    gap: float | None = None
    logprob_error: float | None = None


class SideResult(BaseModel):
    name: str
    role: Role
    depth: int
    auto: bool = False
    variant: Variant = ""
    # False if it has no drafter model, though it may draft from the text.
    drafter: bool = True
    # The side that this one was made from with --new-side.
    base: str | None = None
    # It was to run the first workload only.
    brief: bool = False
    wave: int | None = None
    command: list[str] = []
    # The variables that were added to the caller's.
    environment: dict[str, str] = {}
    log: str
    error: str | None = None
    # The cells that were lost while the engine lived, each with its cause.
    cell_errors: dict[str, str] = {}
    # Why the experts that its rounds touch could not be counted.
    count_error: str | None = None
    startup_s: float | None = None
    # Only in formats 1 and 2: the fall in the whole device's free memory that vLLM logged.
    logged_graph_gib: float | None = None
    # What the device got back when this engine alone was stopped.
    memory_gib: float | None = None
    # The last `accel_report`.
    report: dict[str, Any] | None = None
    cells: list[Cell] = []
    swing: list[Phase] = []
    replies: list[Reply] = []

    def cell(self, load: int, workload: str = STEADY) -> Cell | None:
        return next((c for c in self.cells if (c.workload, c.load) == (workload, load)), None)


class SuiteResult(BaseModel):
    name: str
    model: str
    method: str
    loads: list[int]
    # Empty for the steady greedy decoding of formats 1 and 2.
    traffic: list[Case] = []
    # Overrides of the sampling settings, and a shape's mean prompt length.
    sampling: dict[str, Any] = {}
    prompt_tokens: int = 0
    # The imposed rates. Empty for real weights.
    acceptance: list[float] = []
    # `model` ran in an 8B model's shape.
    widened: bool = False
    prompts: int = 0
    tokens: int
    # Why the replies could not be checked.
    check_error: str | None = None
    sides: list[SideResult]

    @property
    def cases(self) -> list[Case]:
        return self.traffic or [Case(STEADY, load) for load in self.loads]


class DeviceInfo(BaseModel):
    kind: str
    name: str
    memory_gib: float
    simulated: bool


class HostSpeed(BaseModel):
    # A million turns of a Python loop, and the launch of one small kernel from PyTorch.
    python_loop_ms: float
    launch_us: float


class Run(BaseModel):
    """One command on one device. No ratio reaches across runs."""

    started: str
    command: list[str]
    device: DeviceInfo
    cores: int
    host: HostSpeed | None = None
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
            if document["version"] not in range(1, VERSION + 1):
                raise AccelError(
                    f"{path} has format version {document['version']}, and this vllm-accel reads "
                    f"up to {VERSION}. Render it with the release that wrote it."
                )
            found = [Run.model_validate(run) for run in document["runs"]]
        except OSError as error:
            raise AccelError(f"{path} cannot be read: {error.strerror}.") from error
        except (KeyError, RecursionError, TypeError, ValueError, ValidationError) as error:
            raise AccelError(
                f"{path} is damaged, or is not a results.json of `vllm-accel bench`. Give the "
                "file that a run wrote."
            ) from error
        runs += [run for run in found if run not in runs]
    return runs
