"""Run by `test_ascend_install.py` in an Ascend host's environment, over the simulated runtime.

Triton is the real triton-ascend here, and nothing is interpreted. The argument is an empty folder.
"""

import os
import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import sitecustomize

ENUMERATOR = "RT_LIMIT_TYPE_SIMT_WARP_STACK_SIZE"


def stand_in_for_cann(home, headers):
    """Empty libraries to link, and `bisheng`, by which Triton knows an Ascend host."""
    for folder in ("bin", "lib64"):
        (home / folder).mkdir()
    (home / "bin/bisheng").write_text("#!/bin/sh\necho hiipu64\n")
    (home / "bin/bisheng").chmod(0o755)
    for name in ("runtime", "ascendcl"):
        library = home / f"lib64/lib{name}.so"
        subprocess.run(["g++", "-shared", "-x", "c++", os.devnull, "-o", library], check=True)
    if headers:
        for folder in ("include", "pkg_inc"):
            (home / folder).symlink_to(Path(headers, folder))
    else:  # torch_npu's wheel has CANN's public headers, but not the runtime's own
        import torch_npu

        public = Path(torch_npu.__file__).parent / "include/third_party/acl/inc"
        (home / "include").symlink_to(public)
        (home / "pkg_inc/runtime/runtime").mkdir(parents=True)
        (home / "pkg_inc/runtime/runtime/rt.h").write_text(
            "#pragma once\nenum { RT_LIMIT_TYPE_SIMT_STACK_SIZE = 1 };\n"
        )
    os.environ["ASCEND_HOME_PATH"] = str(home)
    os.environ["PATH"] += f":{home / 'bin'}"


def import_all_that_serves():
    from vllm.platforms import current_platform
    from vllm.triton_utils import HAS_TRITON

    assert current_platform.device_type == "npu" and HAS_TRITON
    current_platform.device_backend().set_up_process()
    current_platform.register_triton_kernel_overrides()
    for name in ("attr", "decorator", "scipy", "vllm.entrypoints.cli.serve"):
        import_module(name)
    for name in ("backends.npu", "worker", "selftest.common", "selftest.npu"):
        package = import_module(f"vllm_accel.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if ".fused_target" not in module.name:  # CUDA's
                import_module(module.name)
    for name in ("transformers", "qwen3", "qwen3_moe", "qwen3_5"):
        import_module(f"vllm.model_executor.models.{name}")


def build_host_code(driver, folder, has_cann):
    """Triton's driver and a launcher. Without CANN's headers, only what is known to break."""
    source = Path(driver.__file__).with_name("npu_utils.cpp").read_text()
    assert ENUMERATOR in source
    launcher = '#include "precompiled.h"\nat::Tensor tensor;\n'
    if has_cann:
        metadata = SimpleNamespace(
            workspace_size=64,
            lock_num=1,
            mix_mode="mix",
            compile_on_910_95=False,
            parallel_mode="simd",
            force_simt_only=False,
        )
        launcher = driver.generate_npu_wrapper_src({}, {0: "*bf16", 1: "i32"}, metadata)
    else:
        source = f'#include "runtime/runtime/rt.h"\nint limit = {ENUMERATOR};\n'
    (folder / "npu_utils.cpp").write_text(source)
    print("built", driver._build_npu_ext("npu_utils", None, str(folder / "npu_utils.cpp")))
    print("built", driver.make_npu_launcher_stub(driver.generate_npu_header_src(), launcher))


def main(folder):
    del sitecustomize._HOOKS["triton"]
    del os.environ["TRITON_INTERPRET"], os.environ["CUDA_VISIBLE_DEVICES"]
    os.environ["TRITON_CACHE_DIR"] = str(folder / "cache")
    headers = os.getenv("ASCEND_HOME_PATH")
    stand_in_for_cann(folder, headers)
    from triton.backends import backends

    driver = SimpleNamespace(**backends["ascend"].driver.__init__.__globals__)
    # The real one would load CANN's runtime, and ask the chip.
    chip = SimpleNamespace(
        get_arch=lambda: "Ascend910B3",
        get_aicore_num=lambda: 20,
        get_aivector_core_num=lambda: 40,
        get_device_properties=lambda device: {"max_shared_mem": 1},
    )
    with patch.dict(backends["ascend"].driver.__init__.__globals__, NPUUtils=lambda: chip):
        import_all_that_serves()
        build_host_code(driver, folder, bool(headers))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
