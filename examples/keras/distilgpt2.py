"""Fine-tunes pretrained distilgpt2 under a cap at which plain Keras runs out of memory.

It needs `transformers` 4 with Keras 2, and downloads the model from Hugging Face. The text is the
language reference that comes with Python. Pass `--plain` to leave oomguard out,
`--memory-limit` for another cap, and `--length` to train on one long text at a time.
"""

import argparse
import os
import time
from pydoc_data.topics import topics

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # Hides the allocator's dump.
parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--memory-limit", default="1.8GiB")
parser.add_argument("--plain", action="store_true", help="train with Keras' own `fit`")
parser.add_argument("--length", type=int, help="tokens in each text, up to 1024")
options = parser.parse_args()

import oomguard

oomguard.configure(memory_limit=options.memory_limit)

import numpy as np
import tensorflow as tf
from transformers import AutoTokenizer, TFAutoModelForCausalLM

NAME, BATCH, STEPS = "distilbert/distilgpt2", 8, 4
IGNORED = -100  # The label that the model's own loss leaves out.

tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
paragraphs = [" ".join(it.split()) for it in topics["assignment"].split("\n\n") if len(it) > 100]


def long_texts():
    for name in ("specialnames", "assignment", "formatstrings", "types"):
        batch = tokenizer(
            topics[name], truncation=True, max_length=options.length, return_tensors="np"
        )
        yield {**batch, "labels": batch["input_ids"]}


def short_texts():
    for start in range(0, BATCH * STEPS, BATCH):
        texts = paragraphs[start : start + BATCH]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=96, return_tensors="np")
        yield {**batch, "labels": np.where(batch["attention_mask"], batch["input_ids"], IGNORED)}


batches = long_texts if options.length else short_texts
specs = dict.fromkeys(next(batches()), tf.TensorSpec([None, None], tf.int32))
data = tf.data.Dataset.from_generator(batches, output_signature=specs)
# With no dropout, runs under different caps can be compared digit for digit.
model = TFAutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
model.compile("adam")
model.optimizer.learning_rate = 5e-5

start = time.process_time()
if options.plain:
    history = model.fit(data, steps_per_epoch=STEPS, verbose=0)
else:
    history = oomguard.fit(model, data, steps_per_epoch=STEPS, verbose=0)
    print(history.report)
print(f"Mean loss: {history.history['loss'][0]:.5f}")
print(f"Processor time: {time.process_time() - start:.0f} s")
