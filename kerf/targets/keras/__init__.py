"""model.keras is a plain Keras file, which needs no Kerf to load."""

from kerf.targets.base import Target


class KerasFile(Target):
    name, filename = "keras", "model.keras"
    restores_model = True
