"""Plays a trace's answers again: `Replay` as a model, `RecordedAnswers` for a `FakeProvider`."""
