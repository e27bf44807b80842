"""Ascend NPUs (Atlas A2 and A3), through torch_npu.

Nothing is imported here, so that `refusals` can be read on a machine without torch_npu.
"""
