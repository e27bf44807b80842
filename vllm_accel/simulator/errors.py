"""What the simulated device raises."""


class SimulatorError(RuntimeError):
    """The program did something that an Ascend NPU would refuse, or that is not simulated."""
