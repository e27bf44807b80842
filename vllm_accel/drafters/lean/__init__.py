"""The lean drafter: low-precision copies of the drafter's weights, and fewer kernels a step."""
