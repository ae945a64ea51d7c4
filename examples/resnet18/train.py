"""Train a ResNet-18 by federated averaging: in a simulation, or with --serve at real sites.

Both run the same contract. A site runs `fedcontract client` on its file, and has none of this code.
"""

import argparse
import contextlib
from pathlib import Path

import numpy as np
import torch
from model import ResNet18

import fedcontract as fc

BATCH = fc.TensorType(np.uint8, [None, 3, 32, 32]), fc.TensorType(np.int64, [None])
BATCH_SIZE = 32  # As `fedcontract client` has by default.


def build(model):
    def model_fn():
        return fc.learning.models.from_torch_model(
            model, loss=torch.nn.CrossEntropyLoss(), input_spec=BATCH, metrics=["accuracy"]
        )

    return fc.learning.algorithms.build_weighted_fed_avg(
        model_fn, lambda parameters: torch.optim.SGD(parameters, lr=0.02, momentum=0.9)
    )


def read(file):
    with np.load(file) as arrays:
        return arrays["x"], arrays["y"]


@contextlib.contextmanager
def clients_for(process, options):
    """The sites that connect, or their files."""
    if options.serve:
        with fc.deploy.Server(
            options.address, credentials=options.serve, contracts=[process.next]
        ) as server:
            print(f"Listening on {server.address}", flush=True)
            yield server.clients
    else:
        files = sorted(options.folder.glob("sites/*.npz"))
        yield {file.stem: fc.simulation.batches(read(file), BATCH_SIZE) for file in files}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as split.py wrote it")
    parser.add_argument("--serve", type=Path, metavar="CREDENTIALS", help="the server's folder")
    parser.add_argument("--address", default="127.0.0.1:7878", help="to listen on (%(default)s)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--width", type=int, default=64, help="the first layer's channels (64)")
    parser.add_argument("--output", type=Path, default="resnet18.pt", help="for the state_dict")
    options = parser.parse_args(arguments)
    if not (options.folder / "test.npz").is_file():
        parser.error(f"{options.folder} has no test.npz. Write the folder with split.py.")
    options.output.parent.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    model = ResNet18(options.width)
    process = build(model)
    images, labels = map(torch.from_numpy, read(options.folder / "test.npz"))

    @torch.no_grad()
    def test(weights):
        weights.assign_weights_to(model)
        logits = torch.cat([model.eval()(batch) for batch in images.split(256)])
        loss = torch.nn.functional.cross_entropy(logits, labels).item()
        accuracy = (logits.argmax(1) == labels).float().mean().item()
        print(f"test loss {loss:.4f}, accuracy {accuracy:.3f}", flush=True)
        return {"loss": loss, "accuracy": accuracy}

    with clients_for(process, options) as clients:
        history = fc.simulation.train(
            process, clients, rounds=options.rounds, central_evaluation=test, progress=False
        )
    history.weights.assign_weights_to(model)
    torch.save(model.state_dict(), options.output)
    print(f"The weights are in {options.output}")


if __name__ == "__main__":
    main()
