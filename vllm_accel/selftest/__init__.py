"""`vllm-accel selftest`: compares a device's operators, kernels and graphs with the CPU.

To add a check, write a function with `registry.check` in any module of `common` (every device),
`npu` or `cuda`. Every module there is searched, so there is no list to extend.
"""
