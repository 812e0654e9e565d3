"""Programs as plain data, whose repr can be pasted back, and the grammar that draws them."""

import random
from dataclasses import MISSING, dataclass, fields

from hypothesis import strategies as st

from tests.generated.losses import PAIRWISE_LOSSES, POINTWISE_LOSSES
from tests.generated.ops import FAMILIES, PRODUCTS

node = dataclass(frozen=True, repr=False)


class Node:
    def __repr__(self):
        """Leaves out what has its default."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        parts = [
            repr(value) if field.default is MISSING else f"{field.name}={value!r}"
            for field, value in values
            if value != field.default
        ]
        return f"{type(self).__name__}({', '.join(parts)})"


# A body is a list of layers, and a layer is the name of an op or one of these nodes.


@node
class Residual(Node):
    body: list


@node
class Gated(Node):
    """The input times the sigmoid of the body's result."""

    body: list


@node
class Twice(Node):
    """The body runs twice with the same weights."""

    body: list


@node
class Checkpoint(Node):
    body: list
    reentrant: bool = False


@node
class Branch(Node):
    before: list
    after: list
    step: int  # the first that takes `after`


@node
class Read(Node):
    """The loss has a penalty on the tensor at this place."""

    by: str  # how it leaves the model: "attribute", "hook" or "output"
    penalty: str


@node
class ReadAttention(Node):
    """Attention that is written out, with a penalty on its weights."""

    by: str


@node
class Program(Node):
    body: list
    loss: str = "regression"
    change: tuple[int, str] | None = None  # a step, and the loss from that step on
    precision: str = "float32"
    form: str = "attach"
    offload: bool | None = None
    budget: float | None = None  # as a share of what plain torch saves
    recompute: bool = False
    batch: int = 8
    seed: int = 0

    def loss_at(self, step):
        return self.change[1] if self.change and step >= self.change[0] else self.loss

    def changes(self):
        """The steps in which the loss or a branch changes."""
        return sorted({*_branch_steps(self.body), *(self.change or ())[:1]})


def _branch_steps(body):
    for layer in body:
        if isinstance(layer, Branch):
            yield layer.step
            yield from _branch_steps(layer.before + layer.after)
        else:
            yield from _branch_steps(getattr(layer, "body", []))


NODES = {kind.__name__: kind for kind in Node.__subclasses__()}

# One falls within the exact steps, and the other leaves some settled steps before it.
CHANGE_STEPS = (12, 12, 3)
MOST_DEPTH = 2
WAYS_OUT = ("attribute", "hook", "output")


class Grammar:
    """`choose` picks one of its options. The simplest comes first, since Hypothesis shrinks towards it, and
    an option is repeated to make it likelier.
    """

    def __init__(self, choose):
        self.choose = choose

    def op(self):
        return self.choose(list(self.choose([PRODUCTS, *FAMILIES])))

    def body(self, depth):
        length = self.choose((1, 2, 2, 3) if depth else (1, 2, 3, 3, 4, 5))
        return [self.layer(depth) for _ in range(length)]

    def layer(self, depth):
        leaves = [self.op] * 12 + [self.read]
        if depth == MOST_DEPTH or self.choose((True, True, False) if not depth else (True,) * 5 + (False,)):
            return self.choose(leaves)()
        kind = self.choose((Residual, Residual, Gated, Twice, Checkpoint, Checkpoint, Branch))
        body = self.body(depth + 1)
        if kind is Checkpoint:
            return Checkpoint(body, self.choose((False, True)))
        if kind is Branch:
            return Branch(body, self.body(depth + 1), self.choose(CHANGE_STEPS))
        return kind(body)

    def read(self):
        by, penalty = self.choose(WAYS_OUT), self.choose(("square", "pooled", "log", "neighbours", None))
        return Read(by, penalty) if penalty else ReadAttention(by)

    def loss(self):
        return self.choose(list(self.choose((POINTWISE_LOSSES, POINTWISE_LOSSES, PAIRWISE_LOSSES))))

    def change(self):
        return self.choose(CHANGE_STEPS), self.choose([*POINTWISE_LOSSES, *PAIRWISE_LOSSES])

    def program(self):
        body, loss = self.body(0), self.loss()
        change = self.change() if self.choose((False,) * 4 + (True,)) else None
        budget = self.choose((None,) * 7 + (1.5, 0.6, 0.3, 0.1))
        return Program(
            body,
            loss,
            change if change and change[1] != loss else None,
            precision=self.choose(("float32", "float32", "bfloat16", "autocast")),
            form=self.choose(("attach", "with")),
            # Without a tier the first steps are lossy, and nothing is promised of their noise.
            offload=self.choose((None, None, True)),
            budget=budget,
            recompute=budget is not None and self.choose((False, False, True)),
            batch=self.choose((8, 8, 13)),
            seed=self.choose(range(8)),
        )


@st.composite
def programs(draw):
    return Grammar(lambda options: draw(st.sampled_from(options))).program()


def numbered(number):
    """The same program on every machine, whatever the version of Hypothesis."""
    return Grammar(random.Random(number).choice).program()
