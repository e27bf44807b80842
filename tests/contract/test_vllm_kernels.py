"""The parameters of vLLM's Triton kernels that we make blind to the batch."""

import ast
from importlib.metadata import distribution

from vllm_accel.compat import worker as worker_compat


def kernel_parameters(module):
    """From the source, because vLLM leaves its kernels undecorated where it finds no driver."""
    source = distribution("vllm").locate_file(f"{module.replace('.', '/')}.py").read_text()
    return {
        argument.arg
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef)
        if any("triton.jit" in ast.unparse(each) for each in node.decorator_list)
        for argument in node.args.args
    }


def test_every_module_and_name_meets_a_kernel():
    """A rename in vLLM would bring the late compiles back."""
    listed, met = set(), set()
    for module, names in worker_compat._BATCH_PARAMETERS.items():
        found = kernel_parameters(module) & set(names.split())
        assert found, module
        listed, met = listed | set(names.split()), met | found
    assert met == listed
