"""Scheduling policies. A policy reads a `View` and returns decisions; it never writes scheduler state."""

from nebulasd.scheduler.plugins import names_a_class
from nebulasd.scheduler.policies.checked import CheckedPolicy
from nebulasd.scheduler.policies.fixed import FixedPolicy
from nebulasd.scheduler.policies.homes import HomesPolicy
from nebulasd.scheduler.policies.pooled import Policy
from nebulasd.scheduler.settings import Settings

BUILT_IN = {"homes": HomesPolicy, "pooled": Policy, "fixed": FixedPolicy}


def make_policy(settings: Settings) -> Policy | CheckedPolicy:
    name = settings.policy_name
    if names_a_class(name):
        return CheckedPolicy(name)
    if name not in BUILT_IN:
        raise ValueError(f"policy must be {', '.join(BUILT_IN)} or package.module:Class, not {name!r}")
    if name != "pooled" and not settings.retains:
        raise ValueError(f"policy {name} keeps KV on its workers, so it needs kv `retain`")
    return BUILT_IN[name]()
