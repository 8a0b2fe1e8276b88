"""What the guard adds to the start of fine-tuning MiniLM, which is mostly tracing and planning.

python -m benchmarks.language_model [--rounds N]

It needs `transformers` 4, and downloads sentence-transformers/all-MiniLM-L6-v2. A time is the
processor time of a `fit` of two steps on a new model, with a batch of another length in each.
"""

import argparse
import logging
import statistics
import time
from contextlib import nullcontext

from benchmarks.device import MIB, Device  # Configures TensorFlow, so it goes first.

# isort: split

import numpy as np
import tensorflow as tf
import transformers

from benchmarks.timing import guarded_fit, keras, plain_fit, row, table

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, LENGTHS = 32, (128, 112)
FREE_MIB = 640


def batches():
    for length in LENGTHS:
        ids = np.random.default_rng(0).integers(1000, 9000, (BATCH, length))
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids)}, ids[:, 0] % 2


def first_steps(fit, memory):
    """Returns the seconds, and the micro-batches that a batch was split into."""
    model = transformers.TFAutoModelForSequenceClassification.from_pretrained(MODEL)
    model.compile(keras.optimizers.Adam(2e-5))
    tokens, labels = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None], tf.int32)
    specs = {"input_ids": tokens, "attention_mask": tokens}, labels
    data = tf.data.Dataset.from_generator(batches, output_signature=specs)
    with memory():
        start = time.process_time()
        history = fit(model, data, steps_per_epoch=len(LENGTHS)).history
        return time.process_time() - start, history.get("pieces", [1])[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    logging.getLogger("oomguard").setLevel(logging.CRITICAL)
    transformers.logging.set_verbosity_error()
    device = Device()
    arms = {
        "plain": (plain_fit, nullcontext),
        "guarded": (guarded_fit, nullcontext),
        f"guarded, {FREE_MIB} MiB free": (guarded_fit, lambda: device.leaving(FREE_MIB * MIB)),
    }
    first_steps(*arms["plain"])  # AutoGraph converts the model's code once for all arms.
    runs = [{name: first_steps(*arm) for name, arm in arms.items()} for _ in range(rounds)]
    table(str(device), "Run", "Micro-batches", "Two steps", "Against plain")
    for name in arms:
        seconds = statistics.median(run[name][0] for run in runs)
        ratio = statistics.median(run[name][0] / run["plain"][0] for run in runs)
        row(name, runs[0][name][1], f"{seconds:.1f} s", f"{ratio:.2f}")


if __name__ == "__main__":
    main()
