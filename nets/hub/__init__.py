"""KerasHub's pretrained models are loaded, recognised and saved here. It is an optional extra."""
