"""A stack of SwiGLU experts in Triton, for `train.expert_kernels = "triton"`. Only `needs` imports without Triton."""
