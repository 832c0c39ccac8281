"""An OpenTelemetry-first agent runtime and tracing toolkit."""
