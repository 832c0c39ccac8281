"""Runs queued prompts. Any process that imports `queue` can call `queue.send("support", ...)`.

celery --app examples.celery_worker worker --concurrency 2
"""

import os

from celery import Celery

import agent_otel
from agent_otel.celery import AgentQueue
from examples.support import support

agent_otel.setup("support-worker")
redis = os.environ.get("REDIS_URL", "redis://localhost:6379")
app = Celery(broker=redis, backend=redis)
queue = AgentQueue(app, [support])
