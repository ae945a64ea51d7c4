"""Simulations on a Ray cluster. Making the executor needs the extra `ray`."""

from fedcontract.executors.ray.executor import RayFederatedExecutor

__all__ = ["RayFederatedExecutor"]
