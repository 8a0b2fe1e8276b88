"""What a harness tells the recovery machinery about the step it wants guarded."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal

Phase = Literal["train", "evaluate", "predict"]


@dataclass(frozen=True, kw_only=True)
class Step:
    """A function of one batch, and what is known about it.

    Attributes:
        function: Takes a batch, may call `optimizers`, and returns tensors in any structure.
        keras: The package whose losses and metrics it uses.
        is_validation: It is part of a training run.
        eager: Run it as Python instead of tracing it.
        autograph: Convert its Python control flow when tracing.
        is_stock: It is Keras' own, so it ends with the update and sums any unreduced loss.
        keeps_samples_apart: No sample can affect another's result, so a split needs no audit.
        doubts: Why a split may change the result, as far as the harness can tell.
        unsplittable: Why its batches must stay whole, if they must.
        device: Where it runs.
        replica: Its name in messages, if it is one of several in this process.
        has_peers: Other processes or replicas join its update, and wait for it.
        metrics: Lists the metrics that it updates. Keras creates some during the first call.
        loss_meters: Lists those that weigh each unreduced loss by the size of its batch.
        output_meters: Lists those that weigh a batch by its static size, or by 1 without one.
        surroundings: Entered whenever `function` runs.
        sizes: Returns what is known of the model's size, as fields of `LiveFacts`.
    """

    function: Callable[[Any], Any]
    phase: Phase
    keras: ModuleType
    optimizers: Sequence[Any] = ()
    jit_compile: bool = False
    is_validation: bool = False
    eager: bool = False
    autograph: bool = True
    is_stock: bool = False
    keeps_samples_apart: bool = False
    doubts: Sequence[str] = ()
    unsplittable: str | None = None
    device: str
    replica: str | None = None
    has_peers: bool = False
    metrics: Callable[[], Sequence[Any]] = list
    loss_meters: Callable[[], Sequence[Any]] = list
    output_meters: Callable[[], Sequence[Any]] = list
    surroundings: Callable[[], AbstractContextManager[Any]] = field(default=nullcontext)
    sizes: Callable[[], dict[str, Any]] = dict
