"""A worker refuses to start if its attention is wrong in a form that only its engine uses."""

import pytest
import torch

from tests.npu.configs import eagle, make_config, qwen3_5
from vllm_accel.backends.npu.trials import check_attention
from vllm_accel.errors import AccelError


def keys_as_values(attend, query, key, value, **options):
    return attend(query, key, key, **options)


def mask_ignored(attend, *inputs, **options):
    return attend(*inputs, **options | {"atten_mask": None, "sparse_mode": 0})


@pytest.mark.parametrize(
    ("arguments", "fault", "form"),
    [
        (qwen3_5(), keys_as_values, "that share pages"),
        (eagle(tree_nodes=7), mask_ignored, "a draft tree"),
    ],
)
def test_wrong_attention_stops_the_worker(tmp_path, monkeypatch, arguments, fault, form):
    config, device = make_config(tmp_path, **arguments), torch.device("npu", 0)
    check_attention(config, device)
    operator = torch.ops.npu.npu_fused_infer_attention_score
    attend = operator.out
    monkeypatch.setattr(operator, "out", lambda *x, **options: fault(attend, *x, **options))
    with pytest.raises(AccelError, match=f"{form} differs from the CPU's"):
        check_attention(config, device)
