"""Diagnoses failures that are easily mistaken for out-of-memory errors."""

import re

from oomguard._diagnosis import symptoms
from oomguard._diagnosis.log import Log
from oomguard._diagnosis.result import Diagnosis
from oomguard._diagnosis.symptoms import Symptom

_DEVICE = r"(?P<device>(?:/(?:job:\w+?|replica:\d+|task:\d+|(?:device:)?\w+:[\d*]+))+)"
_ASKED_FOR = (
    ("explicitly assigned to", _DEVICE + "but"),
    ("required incompatible device '", _DEVICE + "'"),
    ("device specification '", _DEVICE + "'"),
    ("requested_device_name_='", _DEVICE + "'"),
)
_PRESENT = ("available devices", r"(?:are|:)?\[?(?P<devices>/[\w/:,]*:\d+)")
_NO_MEMORY_REMEDY = "More memory or a smaller batch will not help."

_ADVICE = {
    symptoms.FULL_DISK: "Free some disk space, or write checkpoints and caches elsewhere.",
    symptoms.TOO_MANY_FILES: "Raise `ulimit -n`, or read fewer files at once.",
    symptoms.MESSAGE_SIZE: "Send or embed less in one message: keep large arrays out of the graph.",
    symptoms.BROKEN_INSTALLATION: "Install the driver, CUDA and cuDNN that this TensorFlow needs.",
    symptoms.POISONED_CONTEXT: (
        "A kernel crashed: restart the process, and find the operation with CUDA_LAUNCH_BLOCKING=1."
    ),
    symptoms.NO_REASON_GIVEN: (
        "Read the lines above it for the reason. If there is none, rule out a full GPU with "
        "TF_FORCE_GPU_ALLOW_GROWTH=true, then check the cuDNN version."
    ),
}


def diagnose_look_alike(log: Log, symptom: Symptom) -> Diagnosis:
    evidence, remedies = ["There is no failed allocation in it."], []
    for phrases, advice in _ADVICE.items():
        if symptom.phrase in phrases:
            evidence, remedies = [f'It says "{symptom.phrase}".'], [advice]
    if not remedies and log.has("ResourceExhausted"):
        evidence = [
            "TensorFlow says ResourceExhausted for disks and files too; no memory is named."
        ]
        remedies = ["If the message is a file's path, check the free disk space and `ulimit -n`."]
    if log.match(symptoms.ALLOCATOR_WARNING, symptoms.OPTIONAL):
        evidence.append("The allocator's warnings are about optional scratch space: harmless.")
    if log.has("% of system memory", "% of free system memory"):
        evidence.append('"Exceeds 10% of system memory" is a notice, not a failure.')
    if log.has("from device: CUDA_ERROR_OUT_OF_MEMORY"):
        evidence.append("The driver refused memory; TensorFlow asked for less and went on.")
    return Diagnosis(
        is_oom=False,
        cause="not-oom",
        other_causes=["library-init"] if symptom.phrase in symptoms.NO_REASON_GIVEN else [],
        evidence=evidence,
        remedies=remedies or ["If the run failed, read its last error: memory is not the cause."],
    )


def diagnose_placement(log: Log, symptom: Symptom) -> Diagnosis:
    match = log.earliest(_ASKED_FOR) or log.near(symptom.position, _DEVICE + "unknown", reach=-120)
    asked = match["device"] if match else ""
    present = match["devices"].split(",") if (match := log.match(*_PRESENT)) else []
    evidence = [f"The graph asks for {asked}."] if asked else []
    if present:
        evidence.append(f"The devices present are {_summarise(present)}.")
    reason, remedies = _mismatch(log, asked, present)
    return Diagnosis(
        is_oom=False,
        cause="placement",
        evidence=[*evidence, reason],
        remedies=[*remedies, _NO_MEMORY_REMEDY],
    )


def _mismatch(log: Log, asked: str, present: list[str]) -> tuple[str, list[str]]:
    soft_placement = (
        "Turn soft placement on: `tf.config.set_soft_device_placement(True)`, or "
        "allow_soft_placement=True in any ConfigProto that you pass."
    )
    job = re.match(r"/job:\w+", asked)
    if job and present and not any(device.startswith(job[0] + "/") for device in present):
        remedies = [
            "Run the graph in a session made with `target=server.target`. Keras opens a local one "
            "of its own when it needs a value: give it yours with `keras.backend.set_session`, or "
            "wrap bare TensorFlow ops between layers in a Lambda layer.",
            f"Or drop {job[0]} from tf.device(): a Horovod rank is a local job with one GPU.",
        ]
        return f"The session that ran the graph is not part of {job[0]}'s cluster.", remedies
    if log.has("no supported kernel", "no kernel for"):
        remedy = 'Or put that operation under `with tf.device("CPU"):`.'
        return "The operation has no kernel for that device or type.", [soft_placement, remedy]
    if present and "GPU" in asked.upper() and not re.search("[:/]GPU:", ",".join(present).upper()):
        remedy = (
            "If there is a GPU, check CUDA_VISIBLE_DEVICES and that this TensorFlow loads CUDA. "
            "For a graph saved on another machine, import it with clear_devices=True."
        )
        return "TensorFlow sees no GPU.", [remedy, soft_placement]
    remedy = "Ask for a device that is present. Visible GPUs are always numbered from GPU:0."
    return "No device present satisfies the request.", [remedy, soft_placement]


def _summarise(devices: list[str]) -> str:
    """Returns "CPU:0, GPU:0 of /job:localhost/replica:0/task:0"."""
    by_task: dict[str, list[str]] = {}
    for device in devices:
        task, _, name = device.rpartition("/")
        by_task.setdefault(task, []).append(name.removeprefix("device:"))
    tasks = (f"{', '.join(names)} of {task or 'this process'}" for task, names in by_task.items())
    return "; ".join(tasks)
