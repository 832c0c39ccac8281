from .fakes.provider import FakeProvider as FakeProvider
from .recording import capture as capture
from .replay.model import Replay as Replay
from .script import (
    ScriptError as ScriptError,
    call as call,
    reasoning as reasoning,
    reply as reply,
    search as search,
)
from .scripted import ScriptedModel as ScriptedModel
from .switches import block_requests as block_requests, swap_model as swap_model
from .traces import Traces as Traces
