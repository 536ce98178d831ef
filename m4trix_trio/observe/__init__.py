"""What operators see of a network: logs, metrics and traces. OpenTelemetry is in `observe.otel`."""
