"""Strict stand-ins for the providers' APIs. They share no code with `agent_otel.providers`."""
