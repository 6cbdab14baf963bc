"""`python -m cluster.learn HEAD REPLICA_PID`, with the model's settings on standard input."""

import sys

from cluster.learn.round import run_round
from configs.schema.fleet import Model

run_round(Model.model_validate_json(sys.stdin.read()), head=sys.argv[1], replica=int(sys.argv[2]))
