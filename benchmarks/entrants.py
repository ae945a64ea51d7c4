"""Who takes part in the comparison, and how each one is run."""

import dataclasses

from workloads import SMALL


@dataclasses.dataclass(frozen=True)
class Entrant:
    label: str
    # The script and arguments for a small workload, and for an everyday one if it runs those.
    small: str
    everyday: str | None = None
    runs_once: bool = False

    def command(self, workload: str) -> list[str] | None:
        template = self.small if workload in SMALL else self.everyday
        return template.format(workload).split() if template else None


# They run in this order, in which those that are compared closely are neighbours. A peer has the
# name of its environment in `peers.py`.
ENTRANTS = {
    "fedjax": Entrant("FedJAX", "fedjax_api.py {}"),
    "keras": Entrant(
        "fedcontract, Keras", "tff_api.py {} fedcontract --arrays", "fedcontract_api.py keras {}"
    ),
    "pfl": Entrant("pfl", "pfl_api.py {}", "pfl_api.py {}"),
    "torch": Entrant(
        "fedcontract, PyTorch", "fedcontract_api.py torch {}", "fedcontract_api.py torch {}"
    ),
    "loop": Entrant("`hand_looped.py`", "hand_looped.py {}", "hand_looped.py {}", runs_once=True),
    "flwr": Entrant("Flower", "flower_api.py {}"),
    "tff": Entrant("TFF", "tff_api.py {}"),
    "tf-data": Entrant(
        "fedcontract, Keras on `tf.data`", "tff_api.py {} fedcontract", runs_once=True
    ),
    "no-metrics": Entrant(
        "fedcontract, Keras with `metrics=[]`", "tff_api.py {} fedcontract --arrays --no-metrics"
    ),
    "fused": Entrant("`hand_fused.py`", "hand_fused.py {}"),
}
OURS = {"keras": "Keras", "torch": "PyTorch"}
PEERS = ("fedjax", "pfl", "flwr", "tff")
BASELINES = ("loop", "tf-data", "no-metrics", "fused")
