"""Where every child process starts."""

from saltern.launch.processes.parent import run_child

if __name__ == "__main__":
    run_child()
