"""Each folder here is one target: a runtime or file format that a model is deployed in."""
