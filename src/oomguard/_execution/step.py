"""What an integration tells the guard about the step that it should run."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

from oomguard._diagnosis.facts import Facts
from oomguard._types import Metric, Nest, Optimizer

Phase = Literal["train", "evaluate", "predict"]


@dataclass(frozen=True, kw_only=True)
class Step:
    """A function of one batch, and what is known about it.

    Attributes:
        function: Takes a batch, may call `optimizers`, and returns tensors in any structure.
        name: What messages call the code that computes its loss.
        is_validation: It is part of a training run.
        eager: Run it as Python instead of tracing it.
        autograph: Convert its Python control flow when tracing.
        why_not_split: Why its batches must stay whole, if they must.
        why_not_sliced: Why it cannot take a slice of a batch, so that only a partition splits it.
        device: Where it runs.
        local_replicas: Under a `tf.distribute` strategy, how many replicas this process runs.
        replica: Which of those it is for.
        shared_update: Returns the `TracedUpdate` of all those replicas, as it runs with offload.
        has_peers: Other processes or replicas join its update, and wait for it.
        is_right_padded: Whether its masks are assumed to suit cuDNN. None until that matters.
        element_spec: Returns the specs that the unguarded step would be traced with, if known.
        relaxes_shapes: Whether the unguarded step is traced with each size open that has varied.
        output_meters: Lists the metrics that weigh a batch by its static size, or by 1 without one.
        layer_names: Lists the names of its layers, for messages.
        surroundings: Entered whenever `function` runs.
        model_facts: Returns what is known of the model's size, for the final error.
    """

    function: Callable[[Nest], Nest]
    name: str
    phase: Phase
    optimizers: Sequence[Optimizer] = ()
    jit_compile: bool = False
    is_validation: bool = False
    eager: bool = False
    autograph: bool = True
    why_not_split: str | None = None
    why_not_sliced: str | None = None
    device: str
    local_replicas: int = 0
    replica: int = 0
    shared_update: Callable[[], Any] | None = None
    has_peers: bool = False
    is_right_padded: bool | None = None
    element_spec: Callable[[], Nest] = lambda: None
    relaxes_shapes: bool = False
    output_meters: Callable[[], Sequence[Metric]] = list
    layer_names: Callable[[], Sequence[str]] = list
    surroundings: Callable[[], AbstractContextManager[object]] = field(default=nullcontext)
    model_facts: Callable[[], Facts] = dict
