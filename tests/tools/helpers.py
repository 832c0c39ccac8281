from agent_otel import Agent, tool
from agent_otel.testing import ScriptedModel, call


def agent_calling(fn, arguments=None, **options):
    model = ScriptedModel([call(tool(fn).name, **(arguments or {})), "done"])
    return Agent(model, name="clerk", tools=[fn], **options)


def result_of(run):
    """The first tool result of a run."""
    return next(message for message in run.messages if message.role == "tool").parts[0]


def ask(fn, /, **arguments):
    """What a model gets back when it calls `fn`."""
    return result_of(agent_calling(fn, arguments).run_sync("Go", deps="the deps"))
