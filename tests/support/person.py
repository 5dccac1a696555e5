"""A person who edits, commits and writes to a database at random, until their standard input closes.

usage: person.py FOLDER SEED JOURNAL_MODE. Each save that succeeds is printed as JSON. A save only ever adds to what
is there, so nothing but waypost can make one disappear.
"""

import contextlib
import itertools
import json
import os
import random
import select
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

FILES = ["a.txt", "m.txt", "notes/z.txt"]


def append(name, word):
    Path(name).parent.mkdir(exist_ok=True)
    with open(name, "a") as file:
        file.write(word + "\n")
    return name, word


def save_as_an_editor_does(name, word):
    Path(name).parent.mkdir(exist_ok=True)
    text = Path(name).read_text() if Path(name).exists() else ""
    Path("../draft").write_text(text + word + "\n")
    os.rename("../draft", name)
    return name, word


def create(name, word):
    return append(f"new-{word}.txt", word)


def commit(name, word):
    command = ["git", "-c", "user.name=p", "-c", "user.email=p@example.com", "-c", "core.abbrev=40", "commit"]
    said = subprocess.run([*command, "--allow-empty", "-m", word], check=True, capture_output=True, text=True).stdout
    return "git", said.partition("]")[0].split()[-1]


class Database:
    def __init__(self, chance, mode):
        self.chance = chance
        self.mode = mode
        self.connection = None

    def insert(self, name, word):
        """The connection stays open for some of the saves that follow."""
        if self.connection is None:
            self.connection = sqlite3.connect("app.db", isolation_level=None)
        try:
            self.connection.executescript(f"pragma journal_mode={self.mode}; pragma synchronous=off")
            self.connection.execute("insert into t values (?, zeroblob(1500))", (word,))
        except sqlite3.OperationalError as error:
            self.close()
            assert error.sqlite_errorname.startswith(("SQLITE_READONLY", "SQLITE_BUSY")), error.sqlite_errorname
            raise
        if self.chance.random() < 0.8:
            self.close()
        return "app.db", word

    def close(self):
        if self.connection:
            self.connection.close()
        self.connection = None


def main(folder, seed, mode):
    os.chdir(folder)
    chance = random.Random(seed)
    database = Database(chance, mode)
    acts = [append, save_as_an_editor_does, create, commit, database.insert, database.insert]
    for number in itertools.count():
        began = time.time()
        with contextlib.suppress(FileNotFoundError, subprocess.CalledProcessError, sqlite3.OperationalError):
            place, word = chance.choice(acts)(chance.choice(FILES), f"v{number}")
            print(json.dumps({"place": place, "word": word, "began": began, "ended": time.time()}), flush=True)
        if select.select([sys.stdin], [], [], chance.random() * 0.03)[0]:
            break
    database.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
