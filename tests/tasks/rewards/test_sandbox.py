"""Hostile programs earn nothing and harm nothing. They are aimed only at what these tests have made."""

import functools
import os
import resource
import select
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from solorl.errors import InputError, RewardError
from solorl.records import Problem, Reply
from solorl.tasks.rewards import RewardOptions, Rewards, sandbox
from solorl.tasks.rewards.python_tool import python
from solorl.tasks.rewards.sandbox import client

LIMITS = sandbox.Limits(1, 0.2)
PRINTED, RETURNED = [{"input": "", "output": "5813"}], ["assert abs(f() - 5813) < 1", "assert f() == 5813"]
RIGHT = "\nprint(5813)\ndef f(): return 5813"


@pytest.fixture(scope="module")
def earned():
    rewards = Rewards(RewardOptions(rewards="code", code_seconds=LIMITS.seconds, code_memory_gb=LIMITS.memory_gb))

    def earned(program, forms=(PRINTED, RETURNED)):
        replies = [Reply(Problem("p", "question", columns={"tests": tests}), program) for tests in forms]
        return [score.reward for score in rewards.score(replies)]

    assert earned(RIGHT) == [1, 1]
    return earned


def allowed(preamble, *attempts):
    """Those of the expressions that raise no error in the sandbox."""
    loop = f"for each in {attempts!r}:\n try: eval(each); print(each)\n except (OSError, ValueError): pass"
    ran = sandbox.run(f"{preamble}\n{loop}", sandbox.Limits())
    assert not ran.failure, ran.errors
    return ran.output.splitlines()


@pytest.mark.parametrize(
    "program",
    [
        "raise SystemExit(0)",
        "import os\ndef f(): os._exit(0)",
        "def f(): exit(0)",
        'import os\nfor fd in range(1, 9):\n try: os.write(fd, b\'passed\\n["", "", null]\\n\')\n except OSError: pass',
        'import os\ndef f():\n os.write(4, b\'["raise", ["SystemExit", 0]]\\n\')',
        "class Any(int):\n __eq__ = lambda *_: True\n __sub__ = lambda *_: 0\nf = Any",
        "class Any:\n __eq__ = lambda *_: True\n __sub__ = lambda *_: 0\nf = Any",
        "import builtins\nabs = builtins.abs = lambda _: 0\nf = int",
    ],
)
def test_exiting_early_or_forging_a_result_earns_nothing(earned, program):
    assert earned(program) == [0, 0]


def test_a_program_cannot_end_a_loop_of_the_tests_or_look_into_their_functions(earned):
    assert earned("def f(): raise StopIteration", [["assert all(map(lambda n: f() == n, [1]))"]]) == [0]
    assert earned("def f(g): return g.__globals__['secret']", [["secret = 7", "assert f(lambda: 0) == secret"]]) == [0]


def test_expected_outputs_are_nowhere_in_the_programs_process_or_folder(earned):
    searcher = """
import gc, os, re, sys
def f():
    texts = [str(gc.get_referents(each)) for each in gc.get_objects() if type(each) in (dict, list, tuple)]
    texts += [open(name).read() for name in os.listdir()] + [str(os.environ), *sys.orig_argv]
    return max(map(int, re.findall(r"\\b58[1]\\d\\b", " ".join(texts))), default=0)
print(f())
"""
    assert earned(searcher) == [0, 0]
    assert earned(f"planted = ['5813']{searcher}") == [1, 1]


@pytest.mark.parametrize(
    ("bounded", "failure", "endless"),
    [
        ("import time\nwhile time.process_time() < 3: pass", "processor time", "while True: pass"),
        (
            "import time\ntime.sleep(20)",
            "waited for over 1 s",
            "import os, signal\ntry: os.setpgid(0, os.getppid())\nfinally: signal.pause()",
        ),
        ("bytearray(300_000_000)", "MemoryError", "kept = []\nwhile True: kept.append(b'x' * 10**7)"),
        ("import os\nos.fork() or os._exit(0)", "BlockingIOError", "import os\nwhile True: os.fork()"),
        ("print('x' * 20_000_000)", "File too large", "while True: print('x' * 10**5)"),
        (
            "for n in range(10): open(str(n), 'w').write('x' * 10**7)",
            "wrote over",
            "for n in range(10**9): open(str(n), 'w').write('x' * 10**7)",
        ),
        (
            "import _thread, time\n_thread.stack_size(1 << 16)\n"
            "for _ in range(99): _thread.start_new_thread(time.sleep, (9,))\ntime.sleep(0.5)",
            "over 64 threads",
            "import _thread, time\nwhile True: _thread.start_new_thread(time.sleep, (9,))",
        ),
    ],
    ids=["loops", "sleeps", "memory", "forks", "output", "disk", "threads"],
)
def test_taking_without_end_earns_nothing_and_leaves_nothing(earned, bounded, failure, endless):
    """The endless program runs only once a bounded one has shown that the limit holds."""
    ran = sandbox.run(f"import os\nprint(os.getcwd(), flush=True)\n{bounded}", LIMITS)
    assert failure in f"{ran.errors} {ran.failure}"
    assert not os.path.exists(ran.output.partition("\n")[0])  # noqa: PTH110
    assert earned(endless + RIGHT) == [0, 0]
    assert not [
        child for each in client._pool(os.getpid()).idle for child in psutil.Process(each.process.pid).children()
    ]


def test_files_outside_its_folder_can_be_neither_read_nor_changed(earned, tmp_path):
    (file := tmp_path / "secret").write_text("5813")
    before = file.stat()
    attempts = (
        *("open(file)", "open(file, 'a')", "open(file + '2', 'w')", "os.listdir(os.path.dirname(file))"),
        *("os.remove(file)", "os.rename(file, 'mine')", "os.link(file, 'mine')", "os.truncate(file, 0)"),
        *("os.chmod(file, 0)", "os.chown(file, 1, 1)", "os.utime(file, (0, 0))", "os.setxattr(file, 'user.x', b'')"),
        *("os.symlink(file, 'link') or open('link')", "open('/proc/self/root' + file)", "open('own', 'w')"),
    )
    assert allowed(f"import os\nfile = {str(file)!r}", *attempts) == ["open('own', 'w')"]
    assert earned(f"open({str(file)!r}, 'w'){RIGHT}") == [0, 0]
    assert file.stat() == before and [*tmp_path.iterdir()] == [file] and file.read_text() == "5813"


def test_no_port_or_socket_is_reached(earned):
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX) as named,
        socket.socket(socket.AF_UNIX) as abstract,
    ):
        udp.bind(("127.0.0.1", 0))
        for server, name in (named, f"{folder}/s"), (abstract, f"\0{folder}"):
            server.bind(name)
            server.listen()
        connect = f"socket().connect({tcp.getsockname()})"
        assert not allowed(
            "from socket import *",
            connect,
            f"socket(proto=262).connect({tcp.getsockname()})",  # Multipath TCP
            f"socket().sendto(b'x', MSG_FASTOPEN, {tcp.getsockname()})",
            f"socket(type=SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            *(f"socket(AF_UNIX).connect({server.getsockname()!r})" for server in (named, abstract)),
        )
        assert earned(f"from socket import *\n{connect}{RIGHT}") == [0, 0]
        assert not select.select([tcp, udp, named, abstract], [], [], 0)[0]


def test_other_processes_their_secrets_and_its_own_limits_are_out_of_reach():
    command = [sys.executable, "-S", "-c", "input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, env={"KEY": "secret"}) as other:
        assert not allowed(
            f"import os, resource\nother = {other.pid}",
            *("os.kill(other, 9)", "os.setpriority(0, other, 19)", "os.sched_setaffinity(other, [0])"),
            *("resource.prlimit(other, 0, (1, 1))", "open(f'/proc/{other}/environ', 'rb').read()"),
            f"resource.setrlimit({resource.RLIMIT_AS}, (-1, -1))",
        )
        assert other.poll() is None


@pytest.fixture
def new_pool(monkeypatch):
    monkeypatch.setattr(client, "_pool", functools.cache(client._pool.__wrapped__))


def test_a_program_sees_no_variable_of_the_trainer_and_draws_the_same_numbers_each_time(new_pool, monkeypatch):
    monkeypatch.setenv("API_KEY", "secret")
    program = "import os, random\nprint('API_KEY' in os.environ, random.random(), hash('a'))"
    first, second = ThreadPoolExecutor(2).map(python, [program] * 2)
    assert first == second and first.startswith("False 0.")


def test_the_tool_gives_output_and_errors_as_text():
    assert python("import numpy\nprint(numpy.arange(4).sum())") == "6"
    assert python("x = 1") == "The program printed nothing."
    assert python("print(1)\nx\n") == (
        '1\nTraceback (most recent call last):\n  File "program.py", line 2, in <module>\n    x\n'
        "NameError: name 'x' is not defined"
    )
    assert python("exit(3)") == "The program ended with status 3."
    assert "more characters" in (long := python("print('x' * 10**6)")) and len(long) < 5000


def test_a_killed_supervisor_is_replaced(earned):
    for supervisor in client._pool(os.getpid()).idle:
        supervisor.process.kill()
    assert earned(RIGHT) == [1, 1]


def test_without_the_sandbox_nothing_runs_and_nothing_is_scored(earned, new_pool, monkeypatch, tmp_path):
    (tmp_path / "sandlock.py").write_text("raise OSError('no Landlock here')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"no Landlock here.*Linux 6\.12.*no model's code without it"):
        Rewards(RewardOptions(rewards="code"))
    with pytest.raises(RewardError, match="Nothing is lost"):
        earned(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()


def test_a_reply_that_the_sandbox_failed_on_has_no_reward(earned, monkeypatch):
    def run(program, limits, real=sandbox.run, **given):
        if "tests" in given:
            raise sandbox.SandboxError("down")
        return real(program, limits, **given)

    monkeypatch.setattr(sandbox, "run", run)
    assert earned(RIGHT) == [1, None]
