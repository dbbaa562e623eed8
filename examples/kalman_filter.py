"""Tracks many objects in the plane at once, with one Kalman filter each."""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Model(NamedTuple):
    """The state is a position and a velocity, of which a sensor sees the position."""

    transition: Tensor
    process_noise: Tensor
    observation: Tensor
    sensor_noise: Tensor

    @classmethod
    def constant_velocity(cls, device: torch.device) -> "Model":
        eye = torch.eye(4, device=device)
        return cls(eye + 0.1 * eye.roll(2, 1).triu(), 0.01 * eye, eye[:2].clone(), eye[:2, :2].clone())


def step(model: Model, mean: Tensor, covariance: Tensor, measured: Tensor) -> tuple[Tensor, Tensor]:
    f, q, h, r = model
    mean = mean @ f.T
    covariance = f @ covariance @ f.T + q

    cross = h @ covariance
    factor = torch.linalg.cholesky(cross @ h.T + r)
    gain = torch.cholesky_solve(cross, factor).mT
    innovation = measured - mean @ h.T
    return mean + (gain @ innovation.unsqueeze(-1)).squeeze(-1), covariance - gain @ cross


def simulate(model: Model, tracks: int, steps: int) -> tuple[Tensor, Tensor]:
    """The true final states, and the measurements of each step."""
    state, measurements = torch.randn(tracks, 4, device=model.transition.device), []
    for _ in range(steps):
        state = state @ model.transition.T + torch.randn_like(state) @ model.process_noise.sqrt()
        measurements.append(state[:, :2] + torch.randn_like(state[:, :2]) @ model.sensor_noise.sqrt())
    return state, torch.stack(measurements)


def track(step: Callable[..., tuple[Tensor, Tensor]], model: Model, measurements: Tensor) -> Tensor:
    tracks = measurements.shape[1]
    mean = measurements.new_zeros(tracks, 4)
    covariance = torch.eye(4, device=mean.device).repeat(tracks, 1, 1)
    for measured in measurements:
        mean, covariance = step(model, mean, covariance, measured)
    return mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor_ext")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tracks", type=int, default=50_000)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = Model.constant_velocity(args.device)
    truth, measurements = simulate(model, args.tracks, args.steps)
    compiled = torch.compile(step, backend=args.backend)
    track(compiled, model, measurements[:2])
    started = time.perf_counter()
    estimate = track(compiled, model, measurements)
    for name, positions in (("the sensor", measurements[-1]), ("the filter", estimate[:, :2])):
        print(f"error of {name}: {(positions - truth[:, :2]).square().mean().sqrt():.3f}")
    print(f"{(time.perf_counter() - started) / args.steps * 1e3:.2f} ms a step")


if __name__ == "__main__":
    main()
