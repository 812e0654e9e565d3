"""Functions named as other libraries' kernels are, which save what those do and write where they write."""

import torch
import torch.nn.functional as F


def stand_in(name, function, saves, writes=(), **attributes):
    """`function` takes the arguments. `saves(result, *arguments)` gives the saved tensors, among which
    backward finds the arguments again. It then overwrites those whose places are in `writes`.
    """

    def forward(ctx, *arguments):
        result = function(*arguments).clone()
        saved = saves(result, *arguments)
        ctx.places = [next(n for n, each in enumerate(saved) if each is x) for x in arguments]
        ctx.save_for_backward(*saved)
        vars(ctx).update(attributes)
        return result.view(result.shape)  # kernels work on rows, and return a view

    def backward(ctx, dy):
        saved = ctx.saved_tensors
        arguments = [saved[place].detach().requires_grad_() for place in ctx.places]
        with torch.enable_grad():
            gradients = torch.autograd.grad(function(*arguments), arguments, dy)
        for place in writes:
            saved[place].data.fill_(torch.nan)
        return gradients

    module, _, name = name.rpartition(".")
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward), "__module__": module}
    return type(name, (torch.autograd.Function,), members)


def inverse(x, centred=False):
    rows = x.flatten(0, -2).float()
    return ((rows.var(-1, correction=0) if centred else rows.square().mean(-1)) + 1e-6).rsqrt()


def mean(x):
    return x.flatten(0, -2).float().mean(-1)


def rms_norm(x, w, offset=0.0):
    return (F.rms_norm(x.float(), x.shape[-1:], eps=1e-6) * (w.float() + offset)).to(x.dtype)


def layer_norm(x, w, b):
    return F.layer_norm(x, x.shape[-1:], w, b, 1e-6)


def swiglu(a, b):
    return F.silu(a) * b


def geglu(a, b):
    return F.gelu(a, approximate="tanh") * b


def attention(q, k, v):
    """In flash-attn's layout, in which the heads come after the tokens."""
    return (
        F.scaled_dot_product_attention(*(x.transpose(-3, -2) for x in (q, k, v)))
        .transpose(-3, -2)
        .contiguous()
    )


def lora(x, a, b):
    return x + x @ a.T @ b.T


def as_given(result, *arguments):
    return arguments


def of_rms_norm(result, x, w):
    return x, w, inverse(x)


def sums(q):
    return q.new_zeros(q.shape[:-1])


LIGER, UNSLOTH = "liger_kernel.ops.any.Liger", "unsloth.kernels.any."
NORMS = {
    "Liger's RMSNorm": stand_in(f"{LIGER}RMSNormFunction", rms_norm, of_rms_norm),
    "with an offset": stand_in(
        f"{LIGER}RMSNormFunction", lambda x, w: rms_norm(x, w, 1), of_rms_norm, offset=1.0
    ),
    "Unsloth's": stand_in(f"{UNSLOTH}Fast_RMS_Layernorm", rms_norm, of_rms_norm, FROM_Y=False, GEMMA=False),
    "DeepSpeed's": stand_in("deepspeed.ops.any._FusedRMSNorm", rms_norm, of_rms_norm),
    "Liger's LayerNorm": stand_in(
        f"{LIGER}LayerNormFunction", layer_norm, lambda y, x, w, b: (x, w, b, mean(x), inverse(x, True))
    ),
}
GATES = {
    "Liger's SwiGLU": stand_in(f"{LIGER}SiLUMulFunction", swiglu, as_given, writes=(0, 1)),
    "Liger's GeGLU": stand_in(f"{LIGER}GELUMulFunction", geglu, as_given, writes=(0, 1)),
    "DeepSpeed's": stand_in("deepspeed.ops.any._SwiGLUFn", swiglu, as_given),
}
ATTENTIONS = {
    "flash-attn 2": stand_in(
        "flash_attn.flash_attn_interface.FlashAttnFunc",
        attention,
        lambda y, q, k, v: (q, k, v, y, sums(q), torch.zeros(2, dtype=torch.long)),
        softmax_scale=0.25,
    ),
    "flash-attn 3": stand_in(
        "flash_attn_interface.FlashAttnVarlenFunc", attention, lambda y, *qkv: (*qkv, y, sums(y), *[None] * 4)
    ),
    "flash-attn 4": stand_in(
        "flash_attn.cute.interface.FlashAttnFunc",
        attention,
        lambda y, *qkv: (*qkv, None, y, sums(y), *[None] * 4),
    ),
    "torch's varlen": stand_in(
        "torch._library.autograd.GeneratedBackwardFor_torch_attn__varlen_attn_default",
        attention,
        lambda y, *qkv: (*qkv, *torch.zeros(2, 2, dtype=torch.int32), y, sums(y), torch.zeros(2)),
    ),
}
LAYERS = {
    "Unsloth's": stand_in(f"{UNSLOTH}LoRA_W", lora, lambda y, x, a, b: (a, b, x, None)),
    "Unsloth's joint": stand_in(
        f"{UNSLOTH}LoRA_QKV", lora, lambda y, x, a, b: (x, *(a, b) * 3, *[None] * 3), (0,)
    ),
}
FLOAT8 = stand_in("torchao.float8.float8_linear.matmul_with_hp_or_float8_args", torch.matmul, as_given)
