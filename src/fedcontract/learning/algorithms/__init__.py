"""Ready-made learning algorithms."""

from fedcontract.compat.missing import explain_missing
from fedcontract.learning.algorithms.ditto import build_ditto
from fedcontract.learning.algorithms.dp_sgd import build_dp_sgd_fed_avg
from fedcontract.learning.algorithms.fed_avg import build_unweighted_fed_avg, build_weighted_fed_avg
from fedcontract.learning.algorithms.fed_dyn import build_fed_dyn
from fedcontract.learning.algorithms.fed_eval import build_fed_eval
from fedcontract.learning.algorithms.fed_nova import build_fed_nova
from fedcontract.learning.algorithms.fed_prox import (
    build_unweighted_fed_prox,
    build_weighted_fed_prox,
)
from fedcontract.learning.algorithms.fed_sgd import build_fed_sgd
from fedcontract.learning.algorithms.kmeans import build_fed_kmeans
from fedcontract.learning.algorithms.mime_lite import (
    build_unweighted_mime_lite,
    build_weighted_mime_lite,
)
from fedcontract.learning.algorithms.personalized import build_personalized_fed_avg
from fedcontract.learning.algorithms.scaffold import build_scaffold

__all__ = [
    "build_ditto",
    "build_dp_sgd_fed_avg",
    "build_fed_dyn",
    "build_fed_eval",
    "build_fed_kmeans",
    "build_fed_nova",
    "build_fed_sgd",
    "build_personalized_fed_avg",
    "build_scaffold",
    "build_unweighted_fed_avg",
    "build_unweighted_fed_prox",
    "build_unweighted_mime_lite",
    "build_weighted_fed_avg",
    "build_weighted_fed_prox",
    "build_weighted_mime_lite",
]

__getattr__ = explain_missing(__name__)
