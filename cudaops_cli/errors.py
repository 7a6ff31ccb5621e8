"""The two ways in which a call can fail."""


class InputError(ValueError):
    """The tensors, files or options are wrong. The command line exits with 2."""


class MachineError(RuntimeError):
    """The machine cannot do the work: no GPU, a failed compile, a full disk. Exit code 3."""
