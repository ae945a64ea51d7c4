"""Federated data: public data sets, and your own."""

from fedcontract.compat.missing import explain_missing
from fedcontract.simulation.datasets import cifar100, emnist, shakespeare
from fedcontract.simulation.datasets.client_data import ClientData
from fedcontract.simulation.datasets.files import FilePerUserClientData
from fedcontract.simulation.datasets.idx import load_idx, read_idx
from fedcontract.simulation.datasets.in_memory import TestClientData
from fedcontract.simulation.datasets.partitioning import partition
from fedcontract.simulation.datasets.sql import (
    SqlClientData,
    load_and_parse_sql_client_data,
    save_to_sql_client_data,
)
from fedcontract.simulation.datasets.tables import from_table

__all__ = [
    "ClientData",
    "FilePerUserClientData",
    "SqlClientData",
    "TestClientData",
    "cifar100",
    "emnist",
    "from_table",
    "load_and_parse_sql_client_data",
    "load_idx",
    "partition",
    "read_idx",
    "save_to_sql_client_data",
    "shakespeare",
]

__getattr__ = explain_missing(__name__)
