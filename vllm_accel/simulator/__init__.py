"""Simulated Ascend NPUs under the real torch_npu. See docs/simulator.md.

`environment` prepares a command's environment, `site/sitecustomize.py` calls `bootstrap` when a
process there imports torch, and `control` is the API for tests. Serving code imports none of it.
"""
