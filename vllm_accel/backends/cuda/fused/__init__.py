"""A decoder's pass for few tokens, in Triton: six to twelve launches a layer.

At these sizes a pass is bound by reading the weights, so the small steps ride on the matmuls.
Between 16-bit matmuls an RMSNorm is split in two: the kernel that writes the residual stream also
writes it times the norm's weight, with partial sums of its squares, and the next matmul scales its
own rows. An FP8 matmul needs rounded inputs, so a kernel of its own does the norm and the rounding.

On Hopper and later, each kernel starts while the one ahead of it ends. Until its `gdc_wait` it
may write nothing, and may read only what no running kernel writes.
"""
