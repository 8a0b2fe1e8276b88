"""Losses that join samples. Each takes labels and a model's outputs."""

import tensorflow as tf

from tests.support.jobs import keras

IGNORED = -100


def crossentropy(labels, logits):
    return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)


def tversky(masks, logits, alpha=0.3, beta=0.7):
    found = tf.sigmoid(logits)
    hits = tf.reduce_sum(masks * found)
    errors = alpha * tf.reduce_sum((1 - masks) * found) + beta * tf.reduce_sum(masks * (1 - found))
    return 1 - hits / (hits + errors)


def dice(masks, logits):
    return tversky(masks, logits, 0.5, 0.5)


def iou(masks, logits):
    return tversky(masks, logits, 1.0, 1.0)


def _views(outputs):
    return [tf.math.l2_normalize(view, -1) for view in tf.split(outputs, 2, -1)]


def info_nce(_, outputs):
    queries, keys = _views(outputs)
    return crossentropy(tf.range(tf.shape(keys)[0]), 5 * tf.matmul(queries, keys, transpose_b=True))


def clip(_, outputs):
    images, texts = _views(outputs)
    logits, own = 5 * tf.einsum("id,jd->ij", images, texts), tf.range(tf.shape(texts)[0])
    return (crossentropy(own, logits) + crossentropy(own, tf.transpose(logits))) / 2


def simclr(_, outputs):
    views, count = tf.concat(_views(outputs), 0), tf.shape(outputs)[0]
    logits = 5 * tf.matmul(views, views, transpose_b=True) - 1e9 * tf.eye(2 * count)
    return tf.reduce_mean(crossentropy(tf.roll(tf.range(2 * count), count, 0), logits))


def batch_hard_triplet(labels, outputs):
    squares = tf.reduce_sum(outputs**2, -1)
    distances = squares[:, None] + squares - 2 * tf.matmul(outputs, outputs, transpose_b=True)
    classes = tf.round(labels[:, 0])
    alike = tf.cast(tf.equal(classes[:, None], classes), tf.float32)
    hardest = tf.reduce_max(distances * alike, 1) - tf.reduce_min(distances + 1e4 * alike, 1)
    return tf.nn.softplus(hardest)


def _standard(values):
    mean, variance = tf.nn.moments(values, [0])
    return (values - mean) * tf.math.rsqrt(variance + 1e-5)


def barlow_twins(_, outputs):
    first, second = map(_standard, tf.split(outputs, 2, -1))
    products = tf.matmul(first, second, transpose_a=True) / tf.cast(tf.shape(first)[0], tf.float32)
    return 0.1 * tf.reduce_sum((products - tf.eye(first.shape[1])) ** 2)


def cox(labels, outputs):
    latest_first = tf.argsort(labels[:, 0], direction="DESCENDING")
    risks, died = tf.gather(outputs[:, 0], latest_first), tf.gather(labels[:, 1] > 0, latest_first)
    return -tf.reduce_mean(tf.boolean_mask(risks - tf.math.cumulative_logsumexp(risks), died))


def listwise(labels, outputs):
    return -tf.reduce_sum(tf.nn.softmax(labels[:, 0]) * tf.nn.log_softmax(outputs[:, 0]))


def rmse(labels, outputs):
    return tf.sqrt(tf.reduce_mean((labels - outputs) ** 2))


def correlation(labels, outputs):
    return 1 - tf.reduce_mean(_standard(labels) * _standard(outputs))


def weighted_tokens(labels, logits):
    labelled = tf.cast(labels != IGNORED, tf.float32)
    losses = crossentropy(tf.maximum(labels, 0), logits)
    return tf.reduce_sum(losses * labelled) / tf.reduce_sum(labelled)


def selected_tokens(labels, logits):
    labelled = labels != IGNORED
    return crossentropy(tf.boolean_mask(labels, labelled), tf.boolean_mask(logits, labelled))


def gathered_tokens(labels, logits):
    places = tf.where(labels != IGNORED)
    return tf.reduce_mean(crossentropy(tf.gather_nd(labels, places), tf.gather_nd(logits, places)))


OF_MASKS = [dice, tversky, iou]
OF_VECTORS = [
    info_nce,
    clip,
    simclr,
    batch_hard_triplet,
    barlow_twins,
    cox,
    listwise,
    rmse,
    correlation,
]
OF_TOKENS = [weighted_tokens, selected_tokens, gathered_tokens]
