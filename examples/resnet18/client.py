"""One of three devices that train a ResNet-18, each on its own third of the data."""

import argparse
from pathlib import Path

import torch
from data import load
from model import resnet18
from torch.nn.functional import cross_entropy

import fedcontract.flower as fl

DEVICES = 3
BATCH_SIZE = 32
QUICK_WIDTH, QUICK_EXAMPLES = 8, 640


class Device(fl.client.NumPyClient):
    def __init__(self, model, train, test):
        self.hardware = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.model, self.train, self.test = model.to(self.hardware), train, test

    def get_parameters(self, config):
        return [tensor.cpu().numpy() for tensor in self.model.state_dict().values()]

    def fit(self, parameters, config):
        self.set_parameters(parameters)
        self.model.train()
        optimizer = torch.optim.SGD(self.model.parameters(), config["learning_rate"], momentum=0.9)
        for images, labels in self.batches(self.train):
            optimizer.zero_grad()
            cross_entropy(self.model(images), labels).backward()
            optimizer.step()
        return self.get_parameters(config), len(self.train[1]), {}

    @torch.no_grad()
    def evaluate(self, parameters, config):
        self.set_parameters(parameters)
        self.model.eval()
        loss, correct, count = 0.0, 0, len(self.test[1])
        for images, labels in self.batches(self.test):
            logits = self.model(images)
            loss += cross_entropy(logits, labels, reduction="sum").item()
            correct += (logits.argmax(1) == labels).sum().item()
        return loss / count, count, {"accuracy": correct / count}

    def set_parameters(self, parameters):
        tensors = map(torch.from_numpy, parameters)
        self.model.load_state_dict(dict(zip(self.model.state_dict(), tensors, strict=True)))

    def batches(self, examples):
        images, labels = map(torch.tensor, examples)
        for picks in torch.randperm(len(labels)).split(BATCH_SIZE):
            yield images[picks].to(self.hardware) / 255, labels[picks].to(self.hardware).long()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="of CIFAR-10's .bin or Fashion-MNIST's .gz files")
parser.add_argument("part", type=int, choices=range(DEVICES), help="which third is this device's")
parser.add_argument("--address", default="127.0.0.1:8080", help="the server's (%(default)s)")
parser.add_argument("--examples", type=int, help="use at most so many to train, and to test")
parser.add_argument("--quick", action="store_true", help="a narrow model and few examples")
options = parser.parse_args()
if options.examples is not None and options.examples < 1:
    parser.error("--examples must be at least 1")

limit = options.examples or (QUICK_EXAMPLES if options.quick else None)
try:
    splits = [load(options.folder, x, options.part, DEVICES, limit) for x in ("train", "test")]
except FileNotFoundError as error:
    parser.error(str(error))
torch.manual_seed(0)
device = Device(resnet18(QUICK_WIDTH) if options.quick else resnet18(), *splits)
fl.client.start_client(
    server_address=options.address, client=device.to_client(), client_id=f"device-{options.part}"
)
