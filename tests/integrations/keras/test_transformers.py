"""The TensorFlow models of `transformers` 4, in tiny random configurations."""

import os
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from tests.support import isolation, memory
from tests.support.jobs import Job, keras

if not find_spec("transformers"):
    pytest.skip("transformers is installed beside Keras 2 only", allow_module_level=True)

pytestmark = pytest.mark.slow

BATCH, VOCABULARY, IGNORED = 24, 60, -100
FREE_MIB = 12
BERT = {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 2048}
NO_DROPOUT = ["hidden_dropout_prob", "attention_probs_dropout_prob"]
NO_DROPOUT += ["resid_pdrop", "embd_pdrop", "attn_pdrop"]


def tiny(kind, **changes):
    """Importing the model sets `TF_USE_LEGACY_KERAS`, which later tests must not inherit."""
    with mock.patch.dict(os.environ):
        import transformers

        model_class = getattr(transformers, kind)
    sizes = {"n_embd": 16, "n_layer": 1, "n_inner": 2048} if "GPT2" in kind else BERT
    options = {"vocab_size": VOCABULARY, "num_attention_heads": 2, "initializer_range": 0.2}
    config = model_class.config_class(**sizes | options | changes, **dict.fromkeys(NO_DROPOUT, 0.0))
    model = model_class(config)
    model.build_in_name_scope()
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9))
    return model


def padded_batches(labels_for):
    """Each is padded to its own longest text. The texts are sorted by length."""
    rng, batches = np.random.default_rng(0), []
    for longest, size in [(48, BATCH), (40, BATCH), (44, BATCH - 5)]:
        mask = np.arange(longest) < np.linspace(2, longest, size)[:, None]
        ids = rng.integers(1, VOCABULARY, mask.shape) * mask
        inputs = {"input_ids": ids, "attention_mask": mask, "labels": labels_for(ids, mask)}
        batches.append({name: array.astype("int32") for name, array in inputs.items()})
    specs = {k: tf.TensorSpec([None] * v.ndim, tf.int32) for k, v in batches[0].items()}
    data = tf.data.Dataset.from_generator(lambda: batches, output_signature=specs)
    return data.apply(tf.data.experimental.assert_cardinality(len(batches)))


TASKS = {
    "TFBertForSequenceClassification": lambda ids, mask: ids[:, 0] % 2,
    "TFBertForTokenClassification": lambda ids, mask: np.where(mask, ids % 2, IGNORED),
    # The shortest texts have no masked token, so some micro-batches have no label at all.
    "TFBertForMaskedLM": lambda ids, mask: np.where(mask & (ids.cumsum(1) > 700), ids, IGNORED),
    "TFGPT2LMHeadModel": lambda ids, mask: np.where(mask, ids, IGNORED),
}


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=pytest.mark.sweep if "Token" in kind else ()) for kind in TASKS],
)
def test_built_in_losses_train_exactly_with_dynamic_padding(kind, pool):
    job = Job(lambda: tiny(kind), lambda: {"x": padded_batches(TASKS[kind])}, {"epochs": 1})
    reference = job.plain()
    with pool.leaving(FREE_MIB, for_data=1):
        run = job.guarded()

    job.assert_same(run, reference)
    assert run.report.exact and run.report.micro_batch_size < BATCH / 2
    # In a pool this small, fragmentation now and then fails a later batch, which is then redone.
    assert run.report.events[0].code == "planned-split", run.report


def test_predict_joins_each_output_along_its_own_batch_axis(pool):
    model, ids = tiny("TFGPT2LMHeadModel"), np.random.default_rng(0).integers(0, 60, (50, 48))
    expected, report = model(ids), oomguard.Report()
    with pool.leaving(FREE_MIB):
        result = oomguard.predict(model, ids, batch_size=BATCH, verbose=0, report=report)

    assert report.exact and report.micro_batch_size < BATCH
    assert result.past_key_values[0].shape == (2, 50, 2, 48, 8)
    for ours, theirs in zip(*map(tf.nest.flatten, (result, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


AFTER_TRANSFORMERS = """
from transformers import TFBertModel
import oomguard
from tests.integrations.keras.test_transformers import FREE_MIB, TASKS, padded_batches, tiny
from tests.support.memory import Pool
import tensorflow as tf

kind, pool = "TFGPT2LMHeadModel", Pool()
model, data = tiny(kind), padded_batches(TASKS[kind]).take(1)
with pool.leaving(FREE_MIB, for_data=1):
    print(oomguard.fit(model, data, verbose=0).report.exact)
    try:
        model.fit(data, verbose=0)
    except tf.errors.ResourceExhaustedError:
        print("plain fit failed")
"""


def test_it_works_once_transformers_has_broken_tf_keras_and_where_plain_keras_fails():
    child = isolation.python("-c", AFTER_TRANSFORMERS, env=memory.CAPPED_CPU)

    assert child.stdout.splitlines() == ["True", "plain fit failed"], child.stderr[-4000:]


def test_gpt2_on_texts_of_which_not_even_one_fits(pool):
    ids = np.random.default_rng(0).integers(1, 4000, (4, 1501), "int32")
    mask = (np.arange(1501) < np.array([[1501], [900], [700], [1000]])).astype("int32")
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": np.where(mask, ids, IGNORED)}
    job = Job(
        lambda: tiny("TFGPT2LMHeadModel", vocab_size=4000, n_inner=64, n_layer=2, n_positions=2048),
        lambda: {"x": inputs, "batch_size": 2, "shuffle": False, "epochs": 1},
    )
    reference = job.plain()
    with pool.leaving(8):
        job.assert_plain_fails()
        run = job.guarded()

    job.assert_same(run, reference)
    assert run.report.exact and run.report.plan.chunks and not run.report.failed_allocations
