"""The measurements behind `headstart bench`, `eval`, `calibrate` and `info`."""
