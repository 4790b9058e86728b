"""The run folder: writing it, resuming from it, and the report and the result that go with it."""
