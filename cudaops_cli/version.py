"""Private. The release, for the command line and for the build."""

__version__ = "0.1.0"
