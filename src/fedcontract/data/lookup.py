"""Finding a client by its id inside a TensorFlow graph."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf


class Lookup:
    """Finds an id by binary search among hashes. A hash table would be refilled on every call."""

    def __init__(self, client_ids: Sequence[str]) -> None:
        with tf.init_scope():
            self._ids = tf.constant([str(client) for client in client_ids], tf.string)
            hashes = _hashed(self._ids)
            self._order = tf.argsort(hashes, stable=True)
            self._hashes = tf.gather(hashes, self._order)

    def position(self, client_id: tf.Tensor) -> tf.Tensor:
        """Where an id is among the ids. The graph fails if it is not there."""
        wanted = _hashed(tf.reshape(client_id, [1]))
        start, stop = (tf.searchsorted(self._hashes, wanted, side)[0] for side in ("left", "right"))
        candidates = self._order[start:stop]
        matches = tf.where(tf.equal(tf.gather(self._ids, candidates), client_id))[:, 0]
        known = tf.raw_ops.Assert(
            condition=tf.size(matches) > 0, data=["There is no client", client_id]
        )
        with tf.control_dependencies([known]):
            return tf.gather(candidates, matches[0])

    def checked(self, client_id: tf.Tensor) -> tf.Tensor:
        """The id itself, in a graph that fails if no client has it."""
        return tf.gather(self._ids, self.position(client_id))


def _hashed(ids: tf.Tensor) -> tf.Tensor:
    return tf.strings.to_hash_bucket_fast(ids, 2**62)
