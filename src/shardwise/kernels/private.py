"""Every private PyTorch name that shardwise uses, so that a new release can break only this file."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_aten = torch.ops.aten
READS_ONE_VALUE = _aten._local_scalar_dense.default


def is_view(operator: Any) -> bool:
    return bool(operator.is_view) or operator is _aten._unsafe_view.default


def written_by(operator: Any) -> list[tuple[int, str]]:
    """The place and name of each argument that an operator changes."""
    arguments = enumerate(operator._schema.arguments)
    return [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]


def flops_of(operator: Any, arguments: Sequence[Any]) -> int:
    """Of matrix products. Causal attention counts as half the square, and its backward as five products to two."""
    name = operator.overloadpacket.__name__.strip("_")
    if name in ("mm", "bmm", "grouped_mm", "addmm", "baddbmm", "multiply"):
        a, b = arguments[:2] if name in ("mm", "bmm", "grouped_mm") else arguments[1:3]
        return int(2 * a.numel() * b.shape[-1])
    if not name.startswith(("scaled_dot_product", "attend", "stack_")):
        return 0
    named = dict(zip((each.name for each in operator._schema.arguments), arguments, strict=False))
    backward = name.endswith("backward")
    if name.startswith("stack_"):
        weights = sum(named[each].shape[1:].numel() for each in ("up_EUH", "down_EHI"))
        return int((4 if backward else 2) * len(named["row_A"]) * weights)
    q, k = (named["q"], named["k"]) if "q" in named else (named["query"], named["key"])
    causal = named.get("causal") or named.get("is_causal")
    return int((5 if backward else 2) * q.numel() * k.shape[2] * (1 if causal else 2))


def cpu_has_fast_bf16() -> bool:
    return bool(torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported())


def _with_rows(x: Tensor) -> Tensor:
    """The flash kernels take a row's numbers to lie side by side, and the CPU's does not check."""
    return x if x.stride(-1) == 1 else x.contiguous()


def flash_forward(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, bias: Tensor | None, scale: float, cpu: bool = False
) -> list[Tensor]:
    """The output and, unlike the public function, the log-sum-exp. Only the CPU kernel takes a bias.

    `cpu` asks for that kernel on `meta`.
    """
    q, k, v = map(_with_rows, (q, k, v))
    if cpu or q.is_cpu:
        return list(
            _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)
        )
    return list(_aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2])


def flash_backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    bias: Tensor | None,
    scale: float,
    cpu: bool = False,
) -> list[Tensor]:
    q, k, v, out = map(_with_rows, (q, k, v, out))
    if cpu or q.is_cpu:
        backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        return list(backward(d_out, q, k, v, out, lse, 0.0, causal, attn_mask=bias, scale=scale))
    random_state = (q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64))  # unread without dropout
    ragged = (None, None, q.shape[2], k.shape[2])
    backward = _aten._scaled_dot_product_flash_attention_backward
    return list(backward(d_out, q, k, v, out, lse.contiguous(), *ragged, 0.0, causal, *random_state, scale=scale))


def fused_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, flash: bool) -> Tensor:
    """Causal attention under autograd, by the GPU's flash kernel or by its memory-efficient one."""
    if flash:
        out: Tensor = _aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=scale)[0]
    else:
        out = _aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, True, scale=scale)[0]
    return out


def run_backward(roots: Sequence[Any], grads: Sequence[Tensor]) -> None:
    """`torch.autograd.backward` would import SymPy to compare shapes, which takes 30 MiB of each rank."""
    torch.autograd.graph._engine_run_backward(
        tuple(roots), tuple(grads), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def compiler_errors() -> type[Exception]:
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def norms(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors), 2, dtype=torch.float32))


def fused_adamw(
    tensors: Sequence[tuple[Tensor, Tensor, Tensor, Tensor]],
    step: Tensor,
    divisor: Tensor,
    skip: Tensor,
    **settings: float,
) -> None:
    """One AdamW step on (weight, gradient / divisor, mean, square), or nothing if `skip` is 1."""
    weights, grads, means, squares = map(list, zip(*tensors, strict=True))
    steps = [step] * len(weights)
    flags = {"amsgrad": False, "maximize": False, "grad_scale": divisor, "found_inf": skip}
    _aten._fused_adamw_(weights, grads, means, squares, [], steps, **settings, **flags)
