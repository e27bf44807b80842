"""`doctor --plan-for`, as a command, on a machine that need have no device."""

import json
import os
import subprocess
import sys
from importlib.resources import files

import pytest

from tests.config.checkpoints import LLAMA, write
from tests.config.test_doctor_gains import LATENT
from vllm_accel.doctor.cards import card_named
from vllm_accel.errors import AccelError


def doctor(*words, **variables):
    command = [sys.executable, "-m", "vllm_accel.cli.main", "doctor", *map(str, words), "--json"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE).stdout)


@pytest.mark.parametrize(
    ("text", "name"), [("h100", "H100"), ("NVIDIA RTX 4090", "RTX4090"), ("Ascend910B4", "A2-32GB")]
)
def test_a_card_is_named_as_people_write_it(text, name):
    assert card_named(text).name == name


def test_an_unknown_card_lists_the_known():
    with pytest.raises(AccelError, match="V100: no such card.*H100"):
        card_named("V100")


@pytest.mark.extended
def test_flashmla_rules_out_the_fast_path_on_an_h100(tmp_path):
    flags = ["--skip-tokenizer-init", "--attention-backend=FLASHMLA", "--plan-for=H100"]
    report = doctor(write(tmp_path, LATENT), *flags)
    assert report["ok"] and report["plan"]["max_num_seqs"] == 1024, report
    assert "attention backend FLASHMLA" in report["gains"][0]["reason"]


@pytest.mark.extended
def test_it_plans_for_a_chip(tmp_path):
    target = write(tmp_path, LLAMA | {"head_dim": 128})
    report = doctor("--plan-for=A2", target, "--skip-tokenizer-init", "-tp", "2")
    assert report["ok"] and report["plan"]["graph_limit"], report
    assert [gain["state"] for gain in report["gains"][:2]] == ["on", "off"]


@pytest.mark.extended
def test_modelscope_without_its_package_is_one_error(tmp_path):
    report = doctor("--plan-for=A2", "a/b", VLLM_USE_MODELSCOPE="True")
    (error,) = [check for check in report["checks"] if check["status"] == "error"]
    assert "VLLM_USE_MODELSCOPE" in error["message"]


@pytest.mark.extended
def test_it_decides_a_hybrids_fast_path_with_no_driver(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    shape = files("vllm_accel.bench") / "data/qwen3.5-9b"
    report = doctor(shape, "--skip-tokenizer-init", "--load-format=dummy", "--plan-for=H100")
    assert report["ok"] and report["gains"][0]["state"] == "on", report
