"""Which node a ServiceAccount token may report for, when two spellings lead to the same node."""

from unittest.mock import Mock

from healthguard.controller.http.access.authz import may_report
from healthguard.controller.http.access.tokens import Principal, Role
from healthguard.model.hosts import HostSet


def test_a_pods_token_needs_the_exact_name_only_in_a_scheduler_that_has_service_accounts():
    node = Mock(record=Mock(schedulers={"pods": "gpu1.example", "batch": "gpu1"}))
    fleet = Mock(find=lambda name: node)

    def allowed(name, issuers):
        principal = Principal(Role.NODE, name, HostSet(name), from_kubernetes=True)
        return may_report(principal, fleet, name, node, issuers)

    assert allowed("gpu1.example", {"pods"})
    assert not allowed("gpu1", {"pods"})
    assert allowed("gpu1", set())
