"""Run code in microVMs on your own machine, through `sbx serve`."""

from ._client import ApiError, Client, SbxError
from ._process import CommandError, Output, Process, Result
from ._sandbox import Entry, Mount, Rule, Sandbox

__all__ = [
    "ApiError",
    "Client",
    "CommandError",
    "Entry",
    "Mount",
    "Output",
    "Process",
    "Result",
    "Rule",
    "Sandbox",
    "SbxError",
]
