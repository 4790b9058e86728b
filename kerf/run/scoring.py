"""The original, the compressed model and each of its files are scored on the test split."""

from functools import partial

from kerf.core.execution import Execution
from kerf.evaluation.job import Job
from kerf.evaluation.scores import Examiner, Scores
from kerf.evaluation.task import Predict
from kerf.nets.net import Net


class Scored:
    def __init__(self, job: Job, compressed: Net, execution: Execution) -> None:
        self._examiner, self._execution = Examiner(job, execution.console), execution
        self.digest, self.samples = compressed.digest(), len(job.data.test)
        self.original = self.of(self._examiner.original, "original")
        self.model = self.of(compressed.predict, "compressed")

    def of(self, predict: Predict, label: str) -> Scores:
        """The label must tell this from all else that is scored in the run."""
        measure, key = (
            partial(self._examiner.measure, predict, label),
            ("scores", label, self.digest),
        )
        return self._examiner.scores(self._execution.checkpoint.remember(key, measure))
