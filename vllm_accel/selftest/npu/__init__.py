"""The checks of torch_npu's operators, in the forms in which the NPU backend calls them."""
