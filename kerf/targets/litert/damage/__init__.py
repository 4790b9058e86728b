"""Any .tflite file is walked beside the model that it was made from, to find where it errs."""
