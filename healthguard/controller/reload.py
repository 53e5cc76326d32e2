"""Follows the policy files while the controller runs."""

import asyncio

import structlog

from healthguard.config.policies import fingerprint
from healthguard.config.settings import Config
from healthguard.controller.controller import Controller
from healthguard.model.errors import UserError

log = structlog.get_logger()

LOOK_EVERY = 0.5
COMPLAIN_EVERY = 120
"""Looks between two reminders that the files are still bad."""


async def follow_policy(controller: Controller, config: Config, loaded: bytes) -> None:
    """`loaded` is the fingerprint from before the running policy was read."""
    last, looks = loaded, 0
    while True:
        await asyncio.sleep(LOOK_EVERY)
        seen = await asyncio.to_thread(fingerprint, config.file.policies, config.folder)
        # A file that is half written can be a valid policy with rules missing, which would put sick nodes back.
        settled, last = seen == last, seen
        looks += 1
        if settled and seen != loaded:
            looks = 0
            if await _reload(controller, config, seen):
                loaded = seen
        if controller.policy_error and looks % COMPLAIN_EVERY == 0:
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
        log.info("policy reloaded", rules=len(policy.rules))
    return True
