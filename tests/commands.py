"""Runs the command line in this process."""

import pytest

from castplan.cli.app import main


def run_command(capfd, line):
    """Gives the exit status, standard output and standard error."""
    capfd.readouterr()
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    return (stop.value.code, *capfd.readouterr())
