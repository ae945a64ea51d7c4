"""Federated analytics: a histogram, and a mean and variance in two passes.

No reading leaves a client. The variance needs the mean first, so its plan has two client stages.

Ends with: mean 37.50, variance 1.06, in 2 client stages
"""

import numpy as np
import tensorflow as tf

import fedcontract as fc

READINGS = fc.FederatedType(fc.SequenceType(np.float32), fc.CLIENTS)


@fc.tf_computation(np.float32)
def one_hot_bin(reading):
    """Bins of one degree from 35 to 40. A reading outside them counts in the nearest."""
    return tf.histogram_fixed_width([reading], [35.0, 40.0], nbins=5)


@fc.federated_computation(READINGS)
def histogram(readings):
    return fc.federated_sum(fc.sequence_sum(fc.sequence_map(one_hot_bin, readings)))


@fc.federated_computation(READINGS)
def mean_and_variance(readings):
    count = fc.federated_sum(fc.sequence_length(readings))

    def average(totals):
        return fc.federated_map(lambda total, n: total / n, (fc.federated_sum(totals), count))

    def squared_deviations(own, centre):
        return fc.sequence_sum(fc.sequence_map(lambda reading: (reading - centre) ** 2, own))

    mean = average(fc.sequence_sum(readings))
    deviations = fc.federated_map(squared_deviations, (readings, fc.federated_broadcast(mean)))
    return mean, average(deviations)


temperatures = {"north": [36.5, 37.0, 38.5], "south": [39.25, 36.5], "east": [37.25], "west": []}
print("histogram", histogram(temperatures))
mean, variance = mean_and_variance(temperatures)
stages = len(fc.framework.compile(mean_and_variance).plan.stages)
print(f"mean {mean:.2f}, variance {variance:.2f}, in {stages} client stages")
