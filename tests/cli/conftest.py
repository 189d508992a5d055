import pytest

from tilesieve.cli import main


@pytest.fixture
def command(capsys):
    """Runs a command line, and returns what it printed: its errors, if it is expected to fail."""

    def run(line, *more, status=0):
        try:
            returned = main([*line.split(), *map(str, more)])
        except SystemExit as stop:
            returned = stop.code
        out, err = capsys.readouterr()
        assert returned == status, out + err
        return err if status else out

    return run
