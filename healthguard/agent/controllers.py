"""Finds the leader among several controllers, and stays with it."""

import time
from collections.abc import Callable, Sequence

from healthguard.agent.client import Reply

SHUNNED_FOR = 5.0
"""A controller that let a post time out is passed over for this long, while another answers."""

Post = Callable[[bytes], Reply]


class Controllers:
    def __init__(self, posts: Sequence[Post], clock: Callable[[], float] = time.monotonic) -> None:
        self._posts, self._clock = list(posts), clock
        self._shunned: dict[Post, float] = {}

    def post(self, body: bytes) -> Reply:
        """Tries each at most once. A report that two of them take does no harm, since events have ids."""
        failures: list[Reply] = []
        for post in sorted(self._posts, key=self._is_shunned):
            if self._is_shunned(post) and any(failure.status for failure in failures):
                break
            reply = post(body)
            if reply.timed_out:
                self._shunned[post] = self._clock() + SHUNNED_FOR
            if 200 <= reply.status < 300 or reply.status in (400, 413, 429):
                self._shunned.pop(post, None)
                self._posts.sort(key=lambda other: other is not post)
                return reply
            failures.append(reply)
        # A leader's own complaint says the most, and a standby's the least.
        worst = min(failures, key=lambda failure: (failure.standby, not failure.status, failure.cause))
        awaited = not worst.status and any(failure.standby for failure in failures)
        return worst._replace(standby=True) if awaited else worst

    def _is_shunned(self, post: Post) -> bool:
        return post in self._shunned and self._clock() < self._shunned[post]
