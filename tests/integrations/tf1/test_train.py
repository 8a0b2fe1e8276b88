"""`oomguard.train`'s arguments, its session's settings, and errors that are not for memory."""

import pytest
import tensorflow as tf

import oomguard
from tests.integrations.tf1 import jobs
from tests.integrations.tf1.jobs import needs_estimator, v1


@pytest.mark.skipif(hasattr(tf, "estimator"), reason="for the versions after 2.15")
def test_without_tf_estimator_it_says_which_versions_have_it():
    with pytest.raises(ImportError, match=rf"up to 2\.15\. This is {tf.__version__}"):
        oomguard.train(object(), jobs.input_fn)


@needs_estimator
def test_bad_arguments():
    with pytest.raises(TypeError, match=r"Received: Sequential\. For a Keras model"):
        oomguard.train(tf.keras.Sequential(), jobs.input_fn)
    with pytest.raises(ValueError, match="Can not provide both steps and max_steps"):
        oomguard.train(jobs.estimator(), jobs.input_fn, steps=1, max_steps=1)


@needs_estimator
def test_steps_count_from_the_checkpoint_and_max_steps_from_zero(pool):
    estimator, ends = jobs.estimator(), []
    for until in ({"steps": 2}, {"steps": 1}, {"max_steps": 4}, {"max_steps": 2}):
        with pool.leaving(jobs.TIGHT_MIB):
            oomguard.train(estimator, jobs.input_fn, **until)
        ends.append(estimator.get_variable_value("global_step"))
    assert ends == [2, 3, 4, 4]


@needs_estimator
def test_a_session_config_keeps_its_settings_and_gains_the_defaults_it_displaced():
    own = v1.ConfigProto(operation_timeout_in_ms=99_000)
    own.graph_options.rewrite_options.remapping = "OFF"
    before = own.SerializeToString()
    estimator, plain, guarded = (
        jobs.estimator(session_config=own),
        jobs.ConfigSpy(),
        jobs.ConfigSpy(),
    )
    estimator.train(jobs.input_fn, [plain], steps=1)
    oomguard.train(estimator, jobs.input_fn, [guarded], steps=1)

    def settings(config):
        rewrites = config.graph_options.rewrite_options
        own_settings = config.operation_timeout_in_ms, rewrites.remapping == rewrites.OFF
        return *own_settings, config.allow_soft_placement, rewrites.meta_optimizer_iterations

    assert settings(plain.config) == (99_000, True, False, 0)
    assert settings(guarded.config) == (99_000, True, True, 1)
    assert own.SerializeToString() == estimator.config.session_config.SerializeToString() == before


@needs_estimator
def test_soft_placement_saves_a_graph_that_asks_for_a_missing_gpu():
    def model(features):
        with tf.device("/gpu:0"):
            return jobs.network(features)

    estimator = jobs.estimator(model=model, session_config=v1.ConfigProto(device_count={"CPU": 1}))
    with pytest.raises(tf.errors.InvalidArgumentError, match="Cannot assign a device"):
        estimator.train(jobs.input_fn, steps=1)
    oomguard.train(estimator, jobs.input_fn, steps=1)
    assert estimator.get_variable_value("global_step") == 1


@needs_estimator
@pytest.mark.parametrize("stray_session", [True, False])
def test_a_graph_for_another_job_is_explained_and_never_retried(caplog, stray_session):
    built = []

    def model(features):
        built.append(features)
        with tf.device("/job:worker/task:0"):
            predicted = jobs.network(features)
        if stray_session:  # as Keras opens one when it needs a value
            with v1.Session() as session:
                session.run(v1.global_variables_initializer())
        return predicted

    with pytest.raises(tf.errors.InvalidArgumentError, match="Cannot assign a device"):
        oomguard.train(jobs.estimator(model=model), jobs.input_fn, steps=1)

    [said] = [record.getMessage() for record in caplog.records if record.name == "oomguard"]
    assert len(built) == 1 and "not retrying" in said
    assert "asks for /job:worker/task:0" in said and "CPU:0 of /job:localhost" in said
    assert "not part of /job:worker's cluster" in said
