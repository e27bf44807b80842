"""Run by Python at start-up, because `vllm-accel simulate` puts this folder on PYTHONPATH.

It only watches imports, so a process that never imports torch pays nothing.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(__file__)
# Module: the function of vllm_accel.simulator.bootstrap to call once it has been imported.
_HOOKS = {
    "torch": "after_torch",
    "torch_npu": "after_torch_npu",
    "torch_npu._init.registry.registry_manager": "after_registry_manager",
    "triton": "after_triton",
    "vllm.envs": "after_vllm_envs",
}


def _call_hook(name: str) -> None:
    if importlib.util.find_spec("vllm_accel") is None:  # run from a checkout, not installed
        sys.path.append(os.path.normpath(os.path.join(_HERE, "..", "..", "..")))
    getattr(importlib.import_module("vllm_accel.simulator.bootstrap"), _HOOKS[name])()


class _HookedLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: object) -> None:
        super().exec_module(module)  # type: ignore[arg-type]
        _call_hook(self.name)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: list[str] | None = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _HOOKS else None
        if spec is not None and spec.origin is not None:
            spec.loader = _HookedLoader(name, spec.origin)
        return spec


def _run_shadowed_sitecustomize() -> None:
    rest = [entry for entry in sys.path if entry != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder)  # type: ignore[arg-type]
    _run_shadowed_sitecustomize()
