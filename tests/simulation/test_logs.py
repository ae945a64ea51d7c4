"""The event files of `log_dir`, which are written without TensorFlow, as TensorFlow reads them."""

import math
import time

import tensorflow as tf

from fedcontract.simulation import Round
from fedcontract.simulation.logs import Logs


def test_tensorflow_reads_the_events_and_writes_the_same_file_from_them(tmp_path):
    long = "é" * 9000  # Its length takes three bytes.
    rounds = [Round(1, {"loss": 0.5, "note": "text"}), Round(2, {"list": [1]})]
    logs = Logs(tmp_path, rounds)
    logs.add([*rounds, Round(300, {long: 7, "huge": -1e300, "flag": True, "zero": 0.0})])
    (path,) = tmp_path.glob("*tfevents*")

    header, *events = tf.compat.v1.train.summary_iterator(str(path))  # It checks the checksums.
    assert header.file_version == "brain.Event:2"
    assert {x.step: {y.tag: y.simple_value for y in x.summary.value} for x in events} == {
        1: {"loss": 0.5},
        2: {},
        300: {long: 7, "huge": -math.inf, "flag": 1, "zero": 0},
    }
    assert all(abs(x.wall_time - time.time()) < 600 for x in events)
    with tf.io.TFRecordWriter(str(tmp_path / "again")) as writer:
        for event in (header, *events):
            writer.write(event.SerializeToString())
    assert (tmp_path / "again").read_bytes() == path.read_bytes()
