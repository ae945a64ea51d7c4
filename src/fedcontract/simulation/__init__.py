"""Simulating a federation on one machine: the clients' data, and the run."""

from fedcontract.compat.missing import explain_missing
from fedcontract.data.batching import batches
from fedcontract.simulation import datasets
from fedcontract.simulation.datasets import ClientData, FilePerUserClientData
from fedcontract.simulation.history import Failure, History, Round
from fedcontract.simulation.stopping import EarlyStopping
from fedcontract.simulation.storage import CheckpointError
from fedcontract.simulation.tff_loop import build_uniform_sampling_fn, run_training_process
from fedcontract.simulation.training import train

__all__ = [
    "CheckpointError",
    "ClientData",
    "EarlyStopping",
    "Failure",
    "FilePerUserClientData",
    "History",
    "Round",
    "batches",
    "build_uniform_sampling_fn",
    "datasets",
    "run_training_process",
    "train",
]

__getattr__ = explain_missing(__name__)
