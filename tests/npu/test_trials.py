"""A worker refuses to start if its attention is wrong in a form that only its engine uses."""

from functools import partial

import pytest
import torch
import torch_npu

from tests.npu.configs import eagle, glm_5, make_config, qwen3_5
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


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("npu_lightning_indexer", lambda run, q, k, w, **rest: run(q, k, w.abs(), **rest)),
        (
            "npu_sparse_flash_attention",
            lambda run, q, k, v, chosen, *x, **rest: run(q, k, v, chosen.clamp(max=99), *x, **rest),
        ),
    ],
)
def test_wrong_sparse_attention_stops_the_worker(tmp_path, monkeypatch, name, fault):
    config, device = make_config(tmp_path, **glm_5()), torch.device("npu", 0)
    check_attention(config, device)
    monkeypatch.setattr(torch_npu, name, partial(fault, getattr(torch_npu, name)))
    with pytest.raises(AccelError, match="indexer chooses differs from the CPU's"):
        check_attention(config, device)
