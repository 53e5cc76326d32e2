"""Follows the policy files while the controller runs."""

import asyncio

import structlog

from healthguard.config.policies import fingerprint
from healthguard.config.settings import Config
from healthguard.controller.controller import Controller
from healthguard.model.errors import UserError
from healthguard.model.findings import SYSTEM_RULES
from healthguard.model.text import format_duration
from healthguard.policy.rules import POLICY_WAIT, Policy

log = structlog.get_logger()

POLL_EVERY = 0.5
POLLS_PER_REMINDER = 120
"""How many polls pass between two log lines that say that the files are still bad."""


async def follow_policy(controller: Controller, config: Config, loaded: bytes) -> None:
    """`loaded` is the fingerprint from before the running policy was read."""
    last, polls, running = loaded, 0, controller.core.queries.policy
    _log_policy(controller, running)
    while True:
        await asyncio.sleep(POLL_EVERY)
        seen = await asyncio.to_thread(fingerprint, config.file.policies, config.folder)
        # Wait until two polls agree. A half-written file can be a valid policy that lacks rules, and loading it
        # would return sick nodes to service.
        settled, last = seen == last, seen
        polls += 1
        if settled and seen != loaded:
            polls = 0
            if await _reload(controller, config, seen):
                loaded = seen
        if controller.core.queries.policy is not running:
            running = controller.core.queries.policy
            log.info("policy reloaded", rules=len(running.rules))
            _log_policy(controller, running)
        if controller.policy_error and polls % POLLS_PER_REMINDER == 0:
            log.error("the policy files are bad; the last good policy keeps running", cause=controller.policy_error)


async def _reload(controller: Controller, config: Config, seen: bytes) -> bool:
    """Returns False if the files changed while they were being read."""
    try:
        policy = await asyncio.to_thread(config.policy)
        if await asyncio.to_thread(fingerprint, config.file.policies, config.folder) != seen:
            return False
        controller.set_policy(policy)
    except UserError as error:
        controller.policy_error = str(error)
    except Exception as error:
        controller.policy_error = controller.supervisor.note("loading the policy", error)
    else:
        if missing := policy.lacks(controller.core.queries.policy.files):
            log.warning(
                "a policy file is gone or empty; the last policy keeps running for a time, in case the file comes back",
                files=", ".join(missing),
                wait=format_duration(POLICY_WAIT),
            )
    return True


def _log_policy(controller: Controller, policy: Policy) -> None:
    for warning in policy.warnings:
        log.warning("the policy may not do what was meant", cause=str(warning))
    names = {rule.name for rule in policy.rules} | SYSTEM_RULES
    orphans = [one.finding for one in controller.core.queries.findings() if one.finding.rule not in names]
    if orphans:
        log.warning(
            "open findings have lost their rule; they clear after a wait, unless a rule finds the same fault by then. "
            "One that is known only from a mark stays until its node is repaired or released",
            rules=", ".join(sorted({finding.rule for finding in orphans})),
            findings=len(orphans),
            wait=format_duration(POLICY_WAIT),
        )
