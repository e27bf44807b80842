"""The soak on a tiny model, which the simulator can serve hundreds of requests with."""

from copy import deepcopy

import pytest

from tests.device.kit import checks
from tests.device.kit.models import Models
from tests.device.kit.server import FORK, Limits, Server
from tests.device.kit.targets import Recipe, make_tokenizer
from tests.device.soak.judge import Judge
from tests.device.soak.suite import Scale, Soak, record, verdict  # noqa: F401

pytestmark = [pytest.mark.only_on("simulator"), pytest.mark.extended]
LIMITS = Limits(4, max_model_len=320, max_num_batched_tokens=128, cache_tokens=640, ceiling=3)


@pytest.fixture(scope="module")
def models():
    return Models(Recipe("llama", "eagle"))


@pytest.fixture(scope="module")
def server(device, log, models, tmp_path_factory):
    models.save(folder := tmp_path_factory.mktemp("models"))
    template = "--chat-template={% for m in messages %}{{ m.content }}{% endfor %}"
    server = Server(device, log, folder / "target", folder / "head", LIMITS, template)
    with server.running(**FORK) as live:
        yield live


@pytest.fixture(scope="module")
def target(models):
    return models.target


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer()


@pytest.fixture(scope="module")
def scale():
    return Scale((30, 20, 20, 20), 10, crowd_reply=14, patience_s=300, tie_margin=checks.TIE_MARGIN)


class TestSoak(Soak):
    pass


@pytest.mark.parametrize(
    "claimed",
    [
        {"temperature": 0},
        {"top_k": 3},
        {"top_p": 0.3},
        {"min_p": 0.5},
        {"allowed_token_ids": [*range(256)]},
    ],
    ids=lambda claimed: next(iter(claimed)),
)
def test_the_judge_sees_an_ignored_setting(record, target, tokenizer, claimed):  # noqa: F811
    """Freely sampled replies, judged as if their requests had asked for more."""
    bodies = [(outcome, outcome.request.body) for outcome in deepcopy(record.outcomes)]
    free = [o for o, body in bodies if body["temperature"] > 0 and not {"top_k", "top_p"} & {*body}]
    for outcome in free:
        outcome.request.body |= claimed
    assert Judge(target, tokenizer, checks.TIE_MARGIN).judge(free).wrong


def test_one_wrong_token_is_not_put_down_to_rounding(record, target, tokenizer):  # noqa: F811
    plain = (o for o in record.outcomes if o.request.kind == "crowd")
    outcome = deepcopy(next(o for o in plain if not o.request.body["temperature"]))
    outcome.choices[0].tokens[-1] ^= 1
    found = Judge(target, tokenizer, checks.TIE_MARGIN).judge([outcome])
    assert len(found.wrong) == 1 and "rounding sways it by 0.0" in found.wrong[0].what
