"""Subprocesses that cannot outlive their owner, and the worker that runs simulations in one."""
