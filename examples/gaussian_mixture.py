"""Fits a Gaussian mixture by gradient descent, on `torch.distributions.MultivariateNormal`."""

import argparse
import time

import torch
from torch import Tensor, nn
from torch.distributions import MultivariateNormal


class Mixture(nn.Module):
    def __init__(self, means: Tensor) -> None:
        super().__init__()
        components, features = means.shape
        self.logits = nn.Parameter(means.new_zeros(components))
        self.means = nn.Parameter(means.clone())
        self.log_scales = nn.Parameter(means.new_zeros(components, features))
        self.shears = nn.Parameter(means.new_zeros(components, features, features))

    def forward(self, points: Tensor) -> Tensor:
        """The mean negative log-likelihood."""
        scale_tril = self.shears.tril(-1) + torch.diag_embed(self.log_scales.exp())
        components = MultivariateNormal(self.means, scale_tril=scale_tril)
        joint = components.log_prob(points.unsqueeze(1)) + self.logits.log_softmax(0)
        return -joint.logsumexp(1).mean()


def sample(count: int, components: int, features: int, device: torch.device) -> Tensor:
    centres = 4 * torch.randn(components, features, device=device)
    shapes = torch.randn(components, features, features, device=device) / features**0.5
    labels = torch.randint(components, (count,), device=device)
    return centres[labels] + (shapes[labels] @ torch.randn(count, features, 1, device=device)).squeeze(-1)


def fit(model: nn.Module, points: Tensor, steps: int) -> float:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05, fused=True)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(points)
        loss.backward()
        optimizer.step()
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor_ext")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--points", type=int, default=100_000)
    parser.add_argument("--components", type=int, default=16)
    parser.add_argument("--features", type=int, default=4)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    torch.manual_seed(0)
    points = sample(args.points, args.components, args.features, args.device)
    model = Mixture(points[: args.components])
    model.compile(backend=args.backend)
    print(f"negative log-likelihood at the start: {fit(model, points, 1):.3f}")
    started = time.perf_counter()
    print(f"after {args.steps} steps: {fit(model, points, args.steps):.3f}")
    print(f"{(time.perf_counter() - started) / args.steps * 1e3:.2f} ms a step")


if __name__ == "__main__":
    main()
