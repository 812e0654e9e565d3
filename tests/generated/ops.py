"""The ops of a generated model. Each maps [batch, TOKENS, WIDTH] to the same shape, so any order is valid."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

SIDE, WIDTH, HEADS = 4, 32, 2
TOKENS = SIDE * SIDE


class Op(nn.Module):
    """Calls `function(x, *parts)`. Each part is given as a function that makes a module or a parameter."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.names = function, [f"p{index}" for index in range(len(parts))]
        for name, part in zip(self.names, parts, strict=True):
            setattr(self, name, part())

    def forward(self, x):
        return self.function(x, *(getattr(self, name) for name in self.names))


def op(function, *parts):
    return partial(Op, function, *parts)


def linear(inputs=WIDTH, outputs=WIDTH, **options):
    return partial(nn.Linear, inputs, outputs, **options)


def matrix(*shape):
    return lambda: nn.Parameter(torch.randn(shape) / shape[-2] ** 0.5)


def vector():
    return nn.Parameter(1 + 0.1 * torch.randn(WIDTH))


def frozen_linear():
    return nn.Linear(WIDTH, WIDTH).requires_grad_(False)


def as_image(x):
    """A channels-last view."""
    return x.mT.unflatten(2, (SIDE, SIDE))


def on_image(function, *parts):
    return op(lambda x, *made: function(as_image(x), *made).flatten(2).mT, *parts)


def image_layer(kind, *arguments, **options):
    return on_image(lambda x, layer: layer(x.contiguous()), partial(kind, *arguments, **options))


def layer(kind, *arguments, **options):
    return partial(kind, *arguments, **options)


def enlarged(x):
    return F.interpolate(x, size=(SIDE, SIDE))


def split_heads(x):
    return x.unflatten(2, (HEADS, -1)).transpose(1, 2)


def join_heads(x):
    return x.transpose(1, 2).flatten(2)


def attention(mix, *parts):
    """With a projection each for queries, keys and values. The keys' bias has no gradient under a softmax."""

    def function(x, query, key, value, *made):
        return join_heads(mix(*(split_heads(project(x)) for project in (query, key, value)), *made))

    return op(function, linear(), linear(), linear(), *parts)


def attention_weights(q, k):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)


def masked_attention(q, k, v):
    future = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
    return F.dropout((q @ k.mT / 4).masked_fill(future, -torch.inf).softmax(-1), 0.1) @ v


def linear_attention(q, k, v):
    q, k = F.elu(q) + 1, F.elu(k) + 1
    return q @ (k.mT @ v) / (q @ k.sum(2)[..., None])


def joint_attention(x, project):
    return join_heads(F.scaled_dot_product_attention(*map(split_heads, project(x).chunk(3, -1))))


def rotary(x):
    angles = torch.arange(TOKENS)[:, None] * torch.linspace(1, 0.01, WIDTH // 2).repeat(2)
    first, second = x.chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat([-second, first], -1) * angles.sin().to(x.dtype)


def written_out_rms_norm(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def written_out_layer_norm(x, weight):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight


def experts(x, router, first, second):
    """The sizes of what the experts save change from step to step."""
    rows = x.flatten(0, 1)
    weight, choice = router(rows).softmax(-1).max(-1)
    result = torch.zeros_like(rows)
    for index, expert in enumerate((first, second)):
        chosen = (choice == index).nonzero()[:, 0]
        result = result.index_add(
            0, chosen, (F.gelu(expert(rows[chosen])) * weight[chosen, None]).to(x.dtype)
        )
    return result.view_as(x)


def recurrence(x, cell):
    states = [x[:, :SIDE]]
    for part in x.split(SIDE, 1):
        states.append(cell(states[-1] + part).tanh())
    return torch.cat(states[1:], 1)


def half_in_place(x, project):
    y = project(x)
    y[..., : WIDTH // 2].tanh_()
    return y


def assigned(x, project):
    y = x.clone()
    y[:, ::2] = project(x[:, 1::2])
    return y


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return grad * gate * (1 + x * (1 - gate))


class Peak(torch.autograd.Function):
    """Its backward tests for equality, so any error in what it saves loses the gradient."""

    @staticmethod
    def forward(ctx, x):
        top = x.amax(1, keepdim=True)
        ctx.save_for_backward(x, top)
        return top.clone()

    @staticmethod
    def backward(ctx, grad):
        x, top = ctx.saved_tensors
        return grad * (x == top)


class Scale(torch.autograd.Function):
    """It saves a parameter."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum((0, 1))


class Squash(torch.autograd.Function):
    """It saves its result, which the next op may save too."""

    @staticmethod
    def forward(x):
        return x.tanh()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0].square())


PRODUCTS = {
    "linear": linear(),
    "mlp": op(lambda x, up, down: down(F.gelu(up(x))), linear(outputs=2 * WIDTH), linear(inputs=2 * WIDTH)),
    "linear_without_bias": linear(bias=False),
    "matrix": op(lambda x, w: x @ w, matrix(WIDTH, WIDTH)),
    "matrix_on_the_left": op(lambda x, w: w @ x, matrix(TOKENS, TOKENS)),
    "matrix_and_its_transpose": op(lambda x, w: F.silu(x @ w) @ w.T, matrix(WIDTH, WIDTH)),
    "einsum": op(lambda x, w: torch.einsum("btd,de->bte", x, w), matrix(WIDTH, WIDTH)),
    "einsum_by_head": op(
        lambda x, w: join_heads(torch.einsum("bhtd,hde->bhte", split_heads(x), w)),
        matrix(HEADS, WIDTH // HEADS, WIDTH // HEADS),
    ),
    "gram": op(lambda x: torch.baddbmm(x, x, x.mT @ x, alpha=1 / (TOKENS * WIDTH))),
    "frozen_linear": frozen_linear,
    "lora": op(lambda x, base, a, b: base(x) + b(a(x)), frozen_linear, linear(outputs=4), linear(inputs=4)),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "scale": op(lambda x, w: x * w, vector),
    "embedding": op(
        lambda x, table: x + table(torch.randint(50, x.shape[:2])), layer(nn.Embedding, 50, WIDTH)
    ),
    "conv1d": op(lambda x, conv: conv(x.mT).mT, layer(nn.Conv1d, WIDTH, WIDTH, 3, padding=1)),
    "conv2d": image_layer(nn.Conv2d, WIDTH, WIDTH, 3, padding=1, groups=2),
    "conv2d_channels_last": on_image(lambda x, conv: conv(x), layer(nn.Conv2d, WIDTH, WIDTH, 1)),
    "depthwise": image_layer(nn.Conv2d, WIDTH, WIDTH, 3, padding=1, groups=WIDTH, padding_mode="reflect"),
    "conv_transpose": image_layer(nn.ConvTranspose2d, WIDTH, WIDTH, 3, padding=1, groups=4),
}

NORMS = {
    "layer_norm": layer(nn.LayerNorm, WIDTH),
    "rms_norm": op(lambda x, w: F.rms_norm(x, [WIDTH], w.to(x.dtype), 1e-6), vector),
    "written_out_rms_norm": op(written_out_rms_norm, vector),
    "written_out_layer_norm": op(written_out_layer_norm, vector),
    "batch_norm": image_layer(nn.BatchNorm2d, WIDTH),
    "batch_norm_1d": op(lambda x, norm: norm(x.flatten(0, 1)).view_as(x), layer(nn.BatchNorm1d, WIDTH)),
    "frozen_batch_norm": on_image(lambda x, norm: norm(x), lambda: nn.BatchNorm2d(WIDTH).eval()),
    "group_norm": image_layer(nn.GroupNorm, 4, WIDTH),
    "instance_norm": image_layer(nn.InstanceNorm2d, WIDTH, affine=True),
    "normalize": op(lambda x: F.normalize(x, dim=-1) * WIDTH**0.5),
}

POINTWISE = {
    **{f.__name__: op(f) for f in (F.relu, F.gelu, F.silu, F.mish, F.elu, F.celu, F.leaky_relu, F.softplus)},
    **{f.__name__: op(f) for f in (F.hardswish, F.hardsigmoid, F.hardtanh)},
    "tanh": op(torch.tanh),
    "sigmoid": op(torch.sigmoid),
    "abs": op(torch.abs),
    "clamp": op(lambda x: x.clamp(-0.5, 1)),
    "squared_relu": op(lambda x: x.relu().square()),
    "written_out_gelu": op(lambda x: 0.5 * x * (1 + (0.8 * (x + 0.045 * x.pow(3))).tanh())),
    "prelu": op(lambda x, w: F.prelu(x.mT, w.to(x.dtype) / 4).mT, vector),
    "softmax": op(lambda x: x.softmax(-1) * 8),
    "log_softmax": op(lambda x: x.log_softmax(1) + 3),
    "dropout": layer(nn.Dropout, 0.2),
    "offset": op(lambda x: x + 3),
    "log": op(lambda x: (x.square() + 0.1).log()),
    "exp": op(lambda x: (-x.square()).exp()),
    "maximum": op(lambda x: torch.maximum(x, x.roll(1, -1))),
    "rotary": op(rotary),
}

ATTENTION = {
    "fused_attention": attention(F.scaled_dot_product_attention),
    "causal_attention": attention(partial(F.scaled_dot_product_attention, is_causal=True)),
    "joint_attention": op(joint_attention, linear(outputs=3 * WIDTH)),
    "written_out_attention": attention(lambda q, k, v: attention_weights(q, k) @ v),
    "masked_attention": attention(masked_attention),
    "linear_attention": attention(linear_attention),
    "multihead_attention": op(
        lambda x, attend: attend(x, x, x)[0], layer(nn.MultiheadAttention, WIDTH, HEADS, batch_first=True)
    ),
}

GATES_AND_POOLS = {
    "swiglu": op(lambda x, gate, up: F.silu(gate(x)) * up(x), linear(), linear()),
    "glu": op(lambda x, up: F.glu(up(x)), linear(outputs=2 * WIDTH)),
    "squeeze_and_excite": op(lambda x, gate: x * gate(x.mean(1, keepdim=True)).sigmoid(), linear()),
    "addcmul": op(lambda x, a, b: torch.addcmul(x, a(x), b(x).tanh()), linear(), linear()),
    "experts": op(experts, linear(outputs=2), linear(), linear()),
    "recurrence": op(recurrence, linear()),
    "max_pool": on_image(lambda x: F.max_pool2d(x, 3, 1, 1)),
    "strided_max_pool": on_image(lambda x: enlarged(F.max_pool2d(x.contiguous(), 2))),
    "avg_pool": on_image(lambda x: F.avg_pool2d(x, 3, 1, 1)),
    "adaptive_pools": on_image(lambda x: enlarged(F.adaptive_avg_pool2d(x, 3) + F.adaptive_max_pool2d(x, 3))),
    "gather": op(lambda x: x.gather(1, torch.randint(TOKENS, x.shape))),
}

WITHOUT_A_RULE = {
    "sin": op(torch.sin),
    "fast_sin": op(lambda x: (10 * x).sin()),
    "erf": op(torch.erf),
    "atan2": op(lambda x: torch.atan2(x, 1 + x.roll(1, 1).square())),
    "logsigmoid": op(F.logsigmoid),
    "lerp": op(lambda x: torch.lerp(x, x.flip(1), x.sigmoid())),
    "var": op(lambda x: x / (x.var(-1, keepdim=True) + 0.1)),
    "logcumsumexp": op(lambda x: x.logcumsumexp(1) - 2),
    "sort": op(lambda x: x.sort(1).values),
    "where": op(lambda x: torch.where(x > 0, x, x.sin())),
}

VIEWS_AND_IN_PLACE = {
    "transposed": op(lambda x: x.mT.contiguous().mT),
    "reshaped": op(lambda x: x.mT.reshape(x.shape)),
    "sliced": op(lambda x, up: up(x)[..., ::2], linear(outputs=2 * WIDTH)),
    "expanded": op(lambda x: x * x[:, :1].expand_as(x).tanh()),
    "halves": op(lambda x: torch.cat([F.gelu(x[..., : WIDTH // 2]), x[..., WIDTH // 2 :].sigmoid()], -1)),
    "overlapping": op(lambda x: F.pad(x[:, 1:] * x[:, :-1].tanh(), (0, 0, 1, 0)) + x),
    "detached_gate": op(lambda x: x * x.detach().sigmoid()),
    "linear_relu_": op(lambda x, project: F.relu(project(x), inplace=True), linear()),
    "linear_silu_": op(lambda x, project: F.silu(project(x), inplace=True), linear()),
    "linear_add_": op(lambda x, project: project(x).add_(x), linear()),
    "linear_mul_": op(lambda x, project: project(x).mul_(x.sigmoid()), linear()),
    "half_in_place": op(half_in_place, linear()),
    "assigned": op(assigned, linear()),
    # These write to whatever came before, so plain torch refuses some of the programs that have them.
    "relu_": op(torch.relu_),
    "mul_": op(lambda x: x.mul_(1.5)),
}

FUNCTIONS = {
    "function": op(Swish.apply),
    "function_saving_its_result": op(Squash.apply),
    "function_saving_a_weight": op(Scale.apply, vector),
    "function_sharing_with_linear": op(lambda x, project: Peak.apply(x) + project(x), linear()),
    "function_sharing_with_gelu": op(lambda x: F.gelu(x) - Peak.apply(x)),
}

FAMILIES = (
    PRODUCTS,
    POINTWISE,
    NORMS,
    ATTENTION,
    GATES_AND_POOLS,
    WITHOUT_A_RULE,
    VIEWS_AND_IN_PLACE,
    FUNCTIONS,
)
OPS = {name: make for family in FAMILIES for name, make in family.items()}
