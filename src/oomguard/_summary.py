"""`Report.plan`: how a batch ran, in terms that do not change with the planner's own."""

from dataclasses import dataclass

from oomguard._planning.plan import ChunkedPart, Plan
from oomguard._types import Shape


@dataclass(frozen=True)
class RecomputeSummary:
    """A step that ran in stages. Sizes are bytes.

    Attributes:
        peak: The most that its tensors were expected to take on the device at once.
        pool: That, with the gaps that the allocator leaves.
        host_bytes: The most of its checkpoints in host memory.
        slowdown: Its expected time, as a multiple of the plain step's.
    """

    peak: int
    pool: int
    host_bytes: int
    slowdown: float


@dataclass(frozen=True)
class OffloadSummary:
    """What was kept in host memory. It is false if nothing was."""

    slot_bytes: int
    gradients: bool
    weight_bytes: int
    by_rows: bool

    def __bool__(self) -> bool:
        return any((self.slot_bytes, self.gradients, self.weight_bytes, self.by_rows))


@dataclass(frozen=True)
class PlanSummary:
    """How a batch ran.

    Attributes:
        micro_batch_size: The most samples that ran at once.
        accumulate: Whether the micro-batches shared one update.
        guarded: Whether a failed attempt could be undone.
        partitioned: Whether what combines samples ran once, on the whole batch.
        two_pass: Whether that took a forward pass of its own.
        chunks: The parts of each micro-batch that ran in chunks, the largest first.
        tile: The shape of the tiles that the largest input was cut into.
        scale: The side of the images, as a share of the original.
        cpu_fallback: Whether the model was moved from its GPU to the CPU.
    """

    micro_batch_size: int
    accumulate: bool
    guarded: bool
    partitioned: bool
    two_pass: bool
    recompute: RecomputeSummary | None
    offload: OffloadSummary
    chunks: tuple[ChunkedPart, ...]
    tile: Shape | None
    scale: float
    cpu_fallback: bool


def summary_of(plan: Plan) -> PlanSummary:
    recompute, offload = None, plan.offload
    if schedule := plan.recompute:
        sizes = schedule.peak, schedule.pool, schedule.host_bytes
        recompute = RecomputeSummary(*sizes, plan.slowdown)
    return PlanSummary(
        micro_batch_size=plan.micro_batch_size,
        accumulate=plan.accumulate,
        guarded=plan.guarded,
        partitioned=plan.partitioned,
        two_pass=plan.two_pass,
        recompute=recompute,
        offload=OffloadSummary(
            offload.slot_bytes, offload.gradients, offload.weight_bytes, offload.row_bytes > 0
        ),
        chunks=plan.chunking.parts if plan.chunking else (),
        tile=plan.tile,
        scale=plan.scale,
        cpu_fallback=plan.cpu_fallback,
    )
