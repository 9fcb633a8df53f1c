import sys

import pytest

from dynrecon.cli.app import main


@pytest.fixture
def run_command(scan, tmp_path, monkeypatch):
    """A function that runs a command line in `tmp_path`, which contains scan.h5.

    It returns the argument of `SystemExit`: the exit status, or the error message.
    """
    monkeypatch.chdir(tmp_path)
    scan.save("scan.h5")

    def run_command(command_line):
        monkeypatch.setattr(sys, "argv", ["dynrecon", *command_line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code

    return run_command
