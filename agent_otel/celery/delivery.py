"""A message in the hands of a worker's main process, from its receipt to its acknowledgement."""

import logging
import threading
import time
import weakref
from typing import Any

from celery.worker.request import Request

_log = logging.getLogger("agent_otel")

_LONGEST_PAUSE = 10.0  # Seconds between renewals: another worker's timeout may be shorter.


class Delivery(Request):  # type: ignore[misc]
    """Celery acknowledges late for a whole task or not at all. This decides for each message."""

    def __init__(self, message: Any, **options: Any) -> None:
        super().__init__(message, **options)
        if hasattr(message.channel, "unacked_index_key"):  # The broker is Redis.
            _renewals.add(self)

    @property
    def task(self) -> Any:
        task = super().task
        return task if task.is_durable(self.args) else _AtMostOnce(task)


class _AtMostOnce:
    """The task, as it would be with early acknowledgement."""

    acks_late = False

    def __init__(self, task: Any) -> None:
        self._task = task

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task, name)


class _Renewals:
    """Keeps Redis from giving away the messages of a worker that is alive.

    Redis cannot tell a dead worker from a slow one, so Celery queues again any message that was
    received more than `visibility_timeout` ago. Moving the time of receipt forward makes that
    timeout the time to notice a death, and no limit on a run or on its wait for a free process.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._deliveries: weakref.WeakSet[Delivery] = weakref.WeakSet()
        self._started = False

    def add(self, delivery: Delivery) -> None:
        with self._lock:
            self._deliveries.add(delivery)
            if self._started:
                return
            self._started = True
        pause = min(delivery.message.channel.visibility_timeout / 4, _LONGEST_PAUSE)
        # Celery's own timers stand still during a warm shutdown, and while a solo pool works.
        threading.Thread(
            target=self._keep_renewing, args=[pause], name="agent_otel.celery", daemon=True
        ).start()

    def _keep_renewing(self, pause: float) -> None:
        while True:
            time.sleep(pause)
            try:
                self._renew()
            except Exception as error:
                _log.warning("Could not renew the messages of runs: %s", type(error).__name__)

    def _renew(self) -> None:
        with self._lock:
            held = [each.message for each in self._deliveries if not each.acknowledged]
        for channel in {message.channel for message in held if not message.channel.closed}:
            now = {each.delivery_tag: time.time() for each in held if each.channel is channel}
            with channel.conn_or_acquire() as redis:
                redis.zadd(channel.unacked_index_key, now, xx=True)  # Only those still there.


_renewals = _Renewals()
