"""A run with an image in each place that can hold one."""

import random

import waypost
from support.tools import reply


def png(seed, size=2000):
    """Bytes that begin as a PNG does, and that do not compress."""
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + random.Random(seed).randbytes(size)


SHOWN = png(1)
TAKEN = png(2, 700_000)  # several chunks
QUEUED = png(3)


@waypost.tool(effect="read")
def screenshot() -> waypost.Media:
    """Take a picture of the screen."""
    return waypost.Media(TAKEN)


def run_with_images(store, id="r"):
    """Labels: `plain` before any image, then `shown`, `taken`, and `queued` while one waits in the inbox."""
    with store.run(id, goal="Look.", dialect="openai") as run:
        run.checkpoint("plain")
        run.send(["This one.", waypost.Media(SHOWN)])
        run.checkpoint("shown")
        run.append(reply(("screenshot", {})))
        run.advance([screenshot])
        run.checkpoint("taken")
        run.append(reply(("screenshot", {})))
        run.send(["And this.", waypost.Media(QUEUED)])
        run.checkpoint("queued")


def carried_on(store, id="r"):
    """The run's messages, once its open call has run and the inbox is delivered."""
    with store.run(id) as run:
        run.advance([screenshot])
        return run.messages
