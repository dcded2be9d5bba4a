import os
import pty
import select
import subprocess
import sys
import time


def at_terminal(args, env, dialogue):
    """Runs a command, typing each answer when the screen ends with its prompt. Gives the screen and the output."""
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-m", "perdure", *args]
    with subprocess.Popen(command, env=env, stdin=terminal, stderr=terminal, stdout=subprocess.PIPE) as process:
        screen, deadline = b"", time.monotonic() + 100
        try:
            for prompt, answer in dialogue:
                while not screen.rstrip(b" ").endswith(prompt.rstrip().encode()):
                    assert time.monotonic() < deadline, screen
                    screen += os.read(keyboard, 4096) if select.select([keyboard], [], [], 1)[0] else b""
                os.write(keyboard, f"{answer}\n".encode())
                screen += b"\n"
            output = process.communicate(timeout=100)[0]
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
    return screen.decode(), output.decode()
