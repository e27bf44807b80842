"""Builds the simulated ACL runtime in csrc/. The project's metadata is in pyproject.toml."""

import os
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# The CANN libraries that torch_npu links to, and the sources that stand in for each.
LIBRARIES = {
    "ascendcl": sorted(glob("csrc/acl/*.cpp")),
    "acl_op_compiler": ["csrc/stubs/op_compiler.cpp"],
    "acl_tdt_channel": ["csrc/stubs/empty.cpp"],
    "ge_runner": ["csrc/stubs/empty.cpp"],
    "graph": ["csrc/stubs/empty.cpp"],
    "hccl": ["csrc/hccl/hccl.cpp"],
}


class BuildLibraries(build_ext):
    """Names each output libNAME.so: they are plain shared libraries, not Python modules."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"


setup(
    cmdclass={"build_ext": BuildLibraries},
    ext_modules=[
        Extension(
            f"vllm_accel.simulator.lib{name}",
            sources,
            depends=glob("csrc/acl/*.h"),
            language="c++",
            extra_compile_args=["-std=c++17", "-O1", "-g0", "-fvisibility=hidden", "-Wextra"],
            extra_link_args=["-pthread", f"-Wl,-soname,lib{name}.so"],
            # Only the simulator needs these, so a machine with no compiler can still install.
            optional=True,
        )
        for name, sources in LIBRARIES.items()
    ],
)
