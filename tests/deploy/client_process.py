"""A client's process, with the data and the fault that a test asks for in JSON."""

import json
import os
import sys
import time
from pathlib import Path

from deploy import contracts

import fedcontract as fc
from fedcontract.deploy.participation.participant import Participant

options = json.loads(sys.argv[1])
number, is_vector = options.pop("number"), options.pop("is_vector", False)
gate, plan = options.pop("gate", None), options.pop("plan", None)
answer = Participant.answer


def load():
    """While the file `gate` exists, the client is at work."""
    while gate and Path(gate).exists():
        time.sleep(0.01)
    return contracts.vector_of(number) if is_vector else number


def answer_or_die(participant, task, fetch):
    """The file `plan` names the step at which the process dies."""
    if plan and Path(plan).exists() and Path(plan).read_text() == task.WhichOneof("kind"):
        os._exit(1)
    return answer(participant, task, fetch)


Participant.answer = answer_or_die
limits = fc.deploy.Limits(keepalive_seconds=options.pop("keepalive", 20))
fc.deploy.run_client(data=load, insecure="credentials" not in options, limits=limits, **options)
