"""Plays a trace's answers again: `Replay` as a model, `RecordedAnswers` for a `FakeProvider`.

reading      what both need: choosing a run, and what became of a model call
messages     recorded messages, read back into `Message`s
recordings   one of our runs, as the turns that `Replay` plays
comparison   where a run departs from its recording
model        `Replay`
answers      `RecordedAnswers`, which takes any framework's trace
"""
