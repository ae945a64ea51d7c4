"""A study's schema, and tables read under it, at a site and in a simulation alike."""

from fedcontract.data.schema.declaration import Schema

__all__ = ["Schema"]
