"""The training engine: a run's plan, the loop, the step and the devices. It knows no task."""
