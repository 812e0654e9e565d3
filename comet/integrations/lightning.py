"""The callback for Lightning."""

from typing import Any

from comet.integrations.common import PolicySource, Settings, metrics
from comet.optional import require
from comet.training.compressor import ActivationCompressor

require("lightning", "lightning")

from lightning.pytorch import Callback, LightningModule, Trainer  # noqa: E402

__all__ = ["CompressionCallback"]


class _Step:
    """Stands in for the strategy's `training_step`: no callback's hooks enclose just that, and the module's
    own `forward` may never be called.
    """

    def __init__(self, strategy: Any, compressor: ActivationCompressor) -> None:
        self._strategy, self._compressor = strategy, compressor
        self._step, self._overridden = strategy.training_step, "training_step" in vars(strategy)
        strategy.training_step = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._compressor:
            return self._step(*args, **kwargs)

    def remove(self) -> None:
        if self._overridden:
            self._strategy.training_step = self._step
        else:
            del self._strategy.training_step
        self._compressor.detach()


class CompressionCallback(Callback):  # type: ignore[misc]
    """Compresses what each `training_step` saves, logs `comet/ratio` and `comet/noise`, and keeps the
    policy's state in each checkpoint.

    `policy` is one of `comet.policies`, or a callable that makes one from the optimizer, such as
    `comet.policies.COMET`. The keywords are those of `comet.attach`. Once training has begun, `compressor` is
    the `comet.ActivationCompressor`.
    """

    def __init__(self, policy: PolicySource = None, **options: Any) -> None:
        self._settings = Settings(policy, options)
        self._loaded: dict[str, Any] = {}  # a checkpoint is read before the optimizer exists
        self._step: _Step | None = None
        self.compressor: ActivationCompressor | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Lightning pickles its callbacks for the processes that it spawns."""
        return vars(self) | {"compressor": None, "_step": None}

    @property
    def state_key(self) -> str:
        return "comet"

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or ({} if self.compressor is None else self.compressor.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def _stop(self) -> None:
        if self._step is not None:
            self._step.remove()
            self._step = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()
        policy = self._settings.policy(trainer.optimizers)
        self.compressor = ActivationCompressor(pl_module, policy, **self._settings.keywords)
        if self._loaded:
            self.compressor.load_state_dict(self._loaded)
            self._loaded = {}
        self._step = _Step(trainer.strategy, self.compressor)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        # A report waits for the device, so it is made only for the steps that Lightning writes out.
        every = trainer.log_every_n_steps
        steps = (
            trainer.global_step if pl_module.automatic_optimization else trainer.fit_loop.total_batch_idx + 1
        )
        if self.compressor is not None and every and steps % every == 0:
            pl_module.log_dict(metrics(self.compressor), on_step=True, on_epoch=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop()
