"""Clients' data, which simulations and deployed sites both read: tables, files and partitions."""
