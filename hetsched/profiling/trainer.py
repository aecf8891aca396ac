"""The child process that trains a correction: examples on stdin, the model on stdout."""

import os
import sys

import msgspec

if __name__ == "__main__":
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    if hasattr(os, "nice"):
        os.nice(19)
    from hetsched.predict.correction import Example, train

    examples = msgspec.json.decode(sys.stdin.buffer.read(), type=list[Example])
    sys.stdout.buffer.write(msgspec.json.encode(train(examples)))
