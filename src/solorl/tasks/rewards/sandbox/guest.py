"""The script that runs inside the sandbox: as a program, as a module that is tested, or as its tests."""

import os
import sys


def _take(name: str, flags: int) -> int:
    descriptor = os.open(name, flags)
    os.unlink(name)  # noqa: PTH108
    return descriptor


def _execute(source: str, name: str) -> dict:
    module = sys.modules[name] = type(sys)(name)
    try:
        exec(compile(source, "program.py", "exec"), vars(module))
    except Exception as error:
        import linecache
        import traceback

        linecache.cache["program.py"] = len(source), None, source.splitlines(keepends=True), "program.py"
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        sys.exit(1)
    return vars(module)


def main(mode: str) -> None:
    if mode != "script":
        import bridge
    os.write(1, b"?")
    if os.read(0, 1) != b"!":  # The supervisor has set the limits.
        sys.exit(1)
    channel = (os.dup(0), os.dup(1)) if mode != "script" else (-1, -1)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(descriptor := _take(name, os.O_WRONLY if number else os.O_RDONLY), number)
        os.close(descriptor)
    with open(_take("source", os.O_RDONLY), encoding="utf-8") as file:
        source = file.read()
    sys.path[0], sys.argv = "", ["program.py"]
    if mode == "script":
        _execute(source, "__main__")
    elif mode == "module":
        bridge.serve(_execute(source, "solution"), *channel)
    else:
        bridge.test(source, *channel)


if __name__ == "__main__":
    main(sys.argv[1])
