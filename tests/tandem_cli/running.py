import subprocess

from tests.support import services


def tandem(*arguments, stdin=b"", env=None):
    command = [*services.TANDEM, *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, env=services.environment(env), timeout=120)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def assert_one_line_failure(done, *words):
    assert done.returncode != 0
    assert len(done.stderr.splitlines()) == 1, done.stderr
    assert done.stderr.startswith("Error: ")
    assert all(str(word) in done.stderr for word in words), done.stderr
