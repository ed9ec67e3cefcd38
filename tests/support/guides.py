"""Following a guide as its reader does: saving its files, typing its commands, and reading what they print."""

import contextlib
import re
import shlex
import subprocess
from pathlib import Path

from tests.support.servers import ANY_PORTS, DALIDET, ROOT, dalidet, run, wait_for

SERVER, GATEWAY = "127.0.0.1:8001", "127.0.0.1:8080"
CALLERS = ("capacity", "detect", "predict", "replay", "verify")


def wording(text):
    """The text without numbers, folders and spacing, and the "at least" that `capacity` adds when its time runs out."""
    text = re.sub(r"(?<![\w/])(/[\w.-]+)+/|─|at least ", "", text)
    return " ".join(re.sub(r"[-+]?\d[\d,.:TZ-]*(?<![,.:])", "#", text).split())


def unprinted(quotation, printed):
    """The quoted lines whose wording was not printed. In a quotation, `...` stands for what is left out."""
    return [
        line
        for line in quotation.splitlines()
        if any(wording(part) not in wording(printed) for part in line.split("..."))
    ]


class Reader(contextlib.ExitStack):
    """Works in the current folder, on the CPU and on free ports. `swaps` puts stand-ins in place of a guide's words."""

    def __init__(self, swaps=()):
        super().__init__()
        self.swaps = dict(swaps)

    def follow(self, guide):
        """Yields each block of quoted output, with what the block of commands before it has printed."""
        printed = ""
        for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/guides" / guide).read_text(), re.DOTALL):
            if language == "toml":  # its first line is a comment with the file's name
                Path(block.split()[1]).write_text(self.swapped(block))
            elif language == "sh":
                printed = "".join(self.type(self.swapped(line)) for line in block.splitlines())
            elif language == "python":
                exec(self.swapped(block), {})
            else:
                yield block, printed

    def swapped(self, text):
        for word, stand_in in self.swaps.items():
            text = text.replace(word, stand_in)
        return text

    def type(self, line):
        program, *words = shlex.split(line, comments=True)
        if program != "dalidet":
            done = run("sh", "-c", line)
        elif words[0] in ("serve", "gateway", "cameras"):
            return getattr(self, words[0])(words)
        else:
            url = ["--url", self.swaps[SERVER]] if words[0] in CALLERS else []
            done = self.dalidet(*words, *url, *(["--device", "cpu"] if words[0] == "build" else []))
        assert done.status == int(line.partition("# exits with status ")[2] or 0), (line, done)
        return done.err + done.out

    dalidet = staticmethod(dalidet)

    def start(self, *words, **options):
        process = self.enter_context(subprocess.Popen([DALIDET, *words], stdout=subprocess.PIPE, text=True, **options))
        self.callback(process.terminate)
        return process

    def serve(self, words):
        ready = self.start(*words, *ANY_PORTS).stdout.readline()
        self.swaps[SERVER] = re.search("gRPC ([^,]+)", ready)[1]
        return ready

    def gateway(self, words):
        ready = self.start(*words, "--url", self.swaps[SERVER], "--port", "0", "--processes", "1").stdout.readline()
        self.swaps[GATEWAY] = re.search("http://([^/]+)", ready)[1]
        return ready

    def cameras(self, words):
        """Watches until `has_seen_enough`."""
        process = self.start(*words, "--url", self.swaps[SERVER], "--metrics-port", "0", stderr=subprocess.STDOUT)
        wait_for(lambda: process.poll() is not None or self.has_seen_enough())
        process.terminate()
        printed = process.communicate(timeout=60)[0]
        assert process.returncode == 0, printed
        return printed

    def has_seen_enough(self):
        events = "".join(file.read_text() for file in Path().glob("*/events/*.jsonl"))
        return '"line"' in events and '"exit"' in events
