"""The mean and variance of readings that stay on their sensors, in two passes.

Ends with: mean 21.0, variance 6.5
"""

import numpy as np

import fedcontract as fc


@fc.federated_computation(fc.FederatedType(np.float32, fc.CLIENTS))
def mean_and_variance(readings):
    mean = fc.federated_mean(readings)
    squares = fc.federated_map(
        lambda reading, centre: (reading - centre) ** 2, (readings, fc.federated_broadcast(mean))
    )
    return {"mean": mean, "variance": fc.federated_mean(squares)}


print(mean_and_variance.type_signature)
print(fc.framework.compile(mean_and_variance))

result = mean_and_variance([18.0, 20.0, 25.0, 21.0])
print(f"mean {result['mean']}, variance {result['variance']}")
