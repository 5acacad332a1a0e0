"""Small real trainings, sound and diverging. Each gives its state_dict at every saved step."""

import math
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn, optim
from torch.nn import functional


class LanguageModel(nn.Module):
    """It learns to predict a sequence that counts in steps of three."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(24, 16)
        self.positions = nn.Parameter(torch.zeros(8, 16))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True, norm_first=True) for _ in range(2))
        )
        self.head = nn.Linear(16, 24)
        for weight in self.parameters():
            if weight.ndim == 2 and weight is not self.positions:
                nn.init.normal_(weight, std=0.02)

    def loss(self):
        tokens = (torch.randint(24, (8, 1)) + 3 * torch.arange(9)) % 24
        logits = self.head(self.layers(self.embed(tokens[:, :-1]) + self.positions))
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class Regression(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
        nn.init.zeros_(self[4].weight)
        nn.init.zeros_(self[4].bias)

    def loss(self):
        inputs = torch.randn(32, 8)
        return functional.mse_loss(self(inputs), 3 + inputs[:, :1] * inputs[:, 1:2] + inputs.sum(1, keepdim=True))


class ResidualNet(nn.Module):
    """Its last norm starts at zero, and its inputs are far from unit scale, so the running variance leaps."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))
        self.fc = nn.Linear(64, 2)
        nn.init.zeros_(self.block[1].weight)

    def loss(self):
        images = 255 * torch.rand(16, 1, 4, 4)
        hidden = self.stem(images)
        labels = images[:, 0, :2].sum((1, 2)) > images[:, 0, 2:].sum((1, 2))
        return functional.cross_entropy(self.fc((hidden + self.block(hidden)).flatten(1)), labels.long())


class ExpertAdapter(nn.Module):
    """LoRA on stacked experts. The last expert gets its first tokens late."""

    def __init__(self):
        super().__init__()
        factors = {"gate_lora_a": 0.1 * torch.randn(4, 2, 12), "gate_lora_b": torch.zeros(4, 12, 2)}
        self.experts = nn.ParameterDict(factors)
        self.wanted, self.calls = 0.2 * torch.randn(4, 12, 12), 0

    def loss(self):
        self.calls += 1
        inputs, used = torch.randn(4, 12, 16), 3 if self.calls < 50 else 4
        errors = (self.experts["gate_lora_b"] @ self.experts["gate_lora_a"] - self.wanted) @ inputs
        return errors[:used].square().mean()


def constant(step):
    return 1


def warm_up(step):
    return min(step / 60, 1)


def restarts(step):
    return (1 + math.cos(math.pi * (step % 40) / 40)) / 2


def raised(factor):
    """A learning rate that is wrong from step 55 on, as after resuming with another config."""
    return lambda step: factor if step >= 55 else 1


def creeping(rate):
    return lambda step: rate ** max(step - 40, 0)


@dataclass
class Training:
    model: type
    optimizer: object
    schedule: object = constant
    saved: list = field(default_factory=lambda: list(range(0, 101, 10)))
    seed: int = 0

    def run(self):
        torch.manual_seed(self.seed)
        model = self.model()
        optimizer = self.optimizer(model.parameters())
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, self.schedule)
        for step in range(self.saved[-1] + 1):
            loss = model.loss()
            if step in self.saved:
                yield step, {key: value.clone() for key, value in model.state_dict().items()}, loss.item()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()


SOUND = {
    "adamw warm-up": Training(LanguageModel, partial(optim.AdamW, lr=1e-2), warm_up),
    "adam, saved at powers of two": Training(
        LanguageModel, partial(optim.Adam, lr=1e-2), warm_up, [0, 1, 2, 4, 8, 16, 32, 64, 100]
    ),
    "sgd, off a plateau": Training(
        LanguageModel, partial(optim.SGD, lr=0.1, momentum=0.9), warm_up, [0, 40, 80, 100], seed=2
    ),
    "adagrad": Training(LanguageModel, partial(optim.Adagrad, lr=3e-2)),
    "sgd with momentum": Training(Regression, partial(optim.SGD, lr=1e-2, momentum=0.9), warm_up),
    "rmsprop restarts": Training(Regression, partial(optim.RMSprop, lr=1e-2), restarts),
    "nesterov with norms": Training(ResidualNet, partial(optim.SGD, lr=5e-2, momentum=0.9, nesterov=True), warm_up),
    "adadelta": Training(ResidualNet, optim.Adadelta),
    "radam on an adapter": Training(ExpertAdapter, partial(optim.RAdam, lr=5e-2)),
    "adamw on an adapter": Training(ExpertAdapter, partial(optim.AdamW, lr=2e-2), warm_up),
}
DIVERGING = {
    "adamw": Training(LanguageModel, partial(optim.AdamW, lr=1e-3), raised(300)),
    "adam, slowly": Training(LanguageModel, partial(optim.Adam, lr=1e-3), creeping(1.2)),
    "sgd with momentum": Training(Regression, partial(optim.SGD, lr=1e-2, momentum=0.9), raised(100)),
    "rmsprop": Training(Regression, partial(optim.RMSprop, lr=1e-3), raised(1000)),
    "sgd with norms": Training(ResidualNet, partial(optim.SGD, lr=1e-2), creeping(1.3)),
    "adagrad": Training(ResidualNet, partial(optim.Adagrad, lr=1e-2), raised(1000)),
    "sgd on an adapter": Training(ExpertAdapter, partial(optim.SGD, lr=0.5), raised(200)),
}
