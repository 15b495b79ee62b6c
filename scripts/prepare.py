"""Builds the environment in .cache/venv and does nothing else. The other scripts do this by themselves."""

from testbed import environment

if __name__ == "__main__":
    environment.prepare()
