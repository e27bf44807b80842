"""A dense decoder's pass for few tokens, in Triton: six to nine launches a layer.

At these sizes a pass is bound by reading the weights, so the small steps ride on the four
matmuls. An RMSNorm is split in two: the kernel that writes the residual stream also writes it
times the norm's weight, with partial sums of its squares, and the next matmul scales its own rows.

On Hopper and later, each kernel starts while the one ahead of it ends. Until its `gdc_wait` it
may read only what no kernel of the pass writes, and may write nothing.
"""
