"""The callback for Hugging Face's Trainer."""

import inspect
import warnings
from typing import Any

from comet.capture.calls import is_compiled
from comet.integrations.common import PolicySource, Settings, metrics
from comet.optional import require
from comet.policies.base import Policy
from comet.training.compressor import ActivationCompressor, attach

require("transformers", "transformers")

from transformers.modeling_layers import GradientCheckpointingLayer  # noqa: E402
from transformers.trainer_callback import CallbackHandler, ExportableState, TrainerCallback  # noqa: E402

__all__ = ["CompressionCallback"]

_CHECKPOINTING = (
    "comet: gradient checkpointing is on, so comet can compress only each layer's input, and what the model "
    "saves outside its layers. Give the callback a `budget`, and it checkpoints only as many layers as that "
    "needs, unless the model is compiled. Or set gradient_checkpointing=False, and give it offload=True."
)


class CometState(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Goes ahead of the Trainer's own callbacks, so that its loggers see what this adds to the logs.

    It also carries the state, under its class's name in trainer_state.json. The Trainer may replace such a
    callback by a new one made from JSON, which would cost the user's own callback its policy.
    """

    def __init__(self, compressor: ActivationCompressor | None = None) -> None:
        self.compressor = compressor

    def state(self) -> dict[str, Any]:
        return {} if self.compressor is None else {"compressor": self.compressor.state_dict()}

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if self.compressor is not None and "loss" in logs:
            found = metrics(self.compressor)
            logs.update(found)
            state.log_history[-1].update(found)


def _handler() -> Any:
    """The Trainer's list of callbacks. It passes them everything but that, so only the stack leads to it."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), CallbackHandler):
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


class CompressionCallback(TrainerCallback):  # type: ignore[misc]
    """Compresses activations during `Trainer.train()`, logs `comet/ratio` and `comet/noise`, and keeps the
    policy's state in each checkpoint.

    `policy` is one of `comet.policies`, or a callable that makes one from the optimizer, such as
    `comet.policies.COMET`. The keywords are those of `comet.attach`. Once training has begun, `compressor` is
    what `comet.attach` returned. With a `budget`, comet takes over the model's gradient checkpointing.
    """

    def __init__(self, policy: PolicySource = None, **options: Any) -> None:
        self._settings = Settings(policy, options)
        self._state = CometState()
        self._taken_over: list[Any] = []  # the modules whose own checkpointing is off meanwhile
        self._has_advised = False
        self.compressor: ActivationCompressor | None = None

    def _lead(self) -> None:
        if (handler := _handler()) is None:
            warnings.warn(
                "comet: the Trainer's callbacks were not found, so nothing is logged or checkpointed.",
                stacklevel=1,
            )
            return
        others = [callback for callback in handler.callbacks if not isinstance(callback, CometState)]
        handler.callbacks = [self._state, *others]  # a new list, as the old one is being walked

    def _stop(self) -> None:
        self._state.compressor = None
        while self._taken_over:
            self._taken_over.pop().gradient_checkpointing = True
        if self.compressor is not None:
            self.compressor.detach()

    def _attach(self, model: Any, policy: Policy | None, compiles: bool) -> None:
        """comet cannot checkpoint within a compiled graph, so such a model keeps its own checkpointing."""
        keywords = self._settings.keywords
        own = [
            module for module in model.modules() if getattr(module, "gradient_checkpointing", None) is True
        ]
        takes_over = (
            own and keywords["budget"] is not None and keywords["recompute"] is not False and not compiles
        )
        if takes_over and not keywords["recompute"]:
            layers = [module for module in own if isinstance(module, GradientCheckpointingLayer)]
            keywords = keywords | {"recompute": layers or True}
        self.compressor = attach(model, policy, **keywords)
        if takes_over:
            self._taken_over = own
            for module in own:
                module.gradient_checkpointing = False
        elif own and not self._has_advised and keywords["recompute"] is not False:
            self._has_advised = True
            warnings.warn(_CHECKPOINTING, stacklevel=1)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._lead()

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any, optimizer: Any, **kwargs: Any
    ) -> None:
        self._stop()  # a run that raised never ended
        self._attach(model, self._settings.policy([optimizer]), args.torch_compile or is_compiled(model))
        assert self.compressor is not None
        saved = state.stateful_callbacks.setdefault(CometState.__name__, {})
        if state.global_step and saved:
            self.compressor.load_state_dict(saved["compressor"])
        self._state.compressor = self.compressor
        self._lead()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()
