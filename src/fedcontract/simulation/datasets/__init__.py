"""Federated data: public data sets, and your own."""

from fedcontract.compat.missing import explain_missing
from fedcontract.data.client_data import ClientData
from fedcontract.data.files import FilePerUserClientData
from fedcontract.data.idx import load_idx, read_idx
from fedcontract.data.in_memory import TestClientData
from fedcontract.data.partitions.partitioning import partition
from fedcontract.data.schema.clients import from_schema
from fedcontract.data.sql import (
    SqlClientData,
    load_and_parse_sql_client_data,
    save_to_sql_client_data,
)
from fedcontract.data.tables.clients import from_table
from fedcontract.simulation.datasets import cifar100, emnist, shakespeare

__all__ = [
    "ClientData",
    "FilePerUserClientData",
    "SqlClientData",
    "TestClientData",
    "cifar100",
    "emnist",
    "from_schema",
    "from_table",
    "load_and_parse_sql_client_data",
    "load_idx",
    "partition",
    "read_idx",
    "save_to_sql_client_data",
    "shakespeare",
]

__getattr__ = explain_missing(__name__)
