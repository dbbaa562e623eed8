"""Trains a small GPT through the inductor_ext backend, and prints what the passes did."""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout runs without being installed

import torch
from torch.distributed.fsdp import FSDPModule
from tqdm import tqdm

import inductor_ext
from examples import parallel
from examples.gpt import BATCH, GPT, Text
from examples.training import OPTIMIZERS, TUNED_LEARNING_RATES, autocast, evaluate, get_default_device, train

EVALUATIONS = 10


def run(name: str, text: Text, args: argparse.Namespace, is_first_rank: bool) -> dict[int, float]:
    """Returns the validation loss by step."""
    torch.manual_seed(0)
    model, steps = GPT().to(text.training.device), args.steps
    if name == args.optimizer[0] and is_first_rank:
        with autocast(text.training.device):
            print(f"The passes on the model:\n{inductor_ext.explain(model)(text.training[:BATCH])}\n")
    compiled = torch.compile(
        parallel.wrap(model, args.parallel) if args.parallel else model, backend="inductor_ext"
    )
    group = torch.distributed.group.WORLD if args.parallel == "ddp" else None
    lr = TUNED_LEARNING_RATES[name] if args.lr is None else args.lr
    optimizers = OPTIMIZERS[name](model, lr, process_group=group, fused=args.fused)
    for options in (options for optimizer in optimizers for options in optimizer.param_groups):
        options["initial_lr"] = options["lr"]  # a checkpoint restores only the options that exist
    if done := parallel.resume(args.checkpoint / name, model, optimizers) if args.checkpoint else 0:
        print(f"Resuming after step {done}")

    last = max(done, min(steps, args.stop_after or steps))
    losses, started = {}, time.perf_counter()
    progress = islice(train(compiled, optimizers, (text.training,), BATCH, steps, 0, done), last - done)
    with tqdm(progress, name, total=steps, initial=done, disable=not is_first_rank) as bar:
        for step, _ in bar:
            if step % max(1, steps // EVALUATIONS) == 0 or step == last:
                if args.checkpoint:
                    parallel.save(args.checkpoint / name, model, optimizers, step)
                losses[step] = validate(compiled, model, text)
                bar.set_postfix(validation_loss=f"{losses[step]:.3f}")
    losses = losses or {last: validate(compiled, model, text)}
    seconds = time.perf_counter() - started
    for optimizer in optimizers:
        if is_first_rank and hasattr(optimizer, "explain"):
            print(optimizer.explain())
    print(f"{name}: validation loss {losses[last]:.4f} after {last} steps, {seconds:.0f} s with compiling\n")
    return losses


def validate(compiled: Callable[..., torch.Tensor], model: GPT, text: Text) -> float:
    if not torch.distributed.is_initialized():
        return evaluate(compiled, (text.validation,), BATCH)
    # DDP and FSDP expect a backward after each forward that records a graph.
    with torch.no_grad():
        loss = evaluate(model, (text.validation,), BATCH)
    if isinstance(model, FSDPModule):
        model.reshard()
    return loss


def plot(curves: dict[str, dict[int, float]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="validation loss (nats a token)")
    for name, losses in curves.items():
        axes.plot(list(losses), list(losses.values()), marker=".", label=f"{name}: {losses[max(losses)]:.3f}")
    axes.legend()
    axes.grid(alpha=0.3)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)
    print(f"Saved {file}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument(
        "--optimizer", nargs="+", choices=OPTIMIZERS, default=["shampoo"], help="one run each"
    )
    parser.add_argument("--lr", type=float, help="default: each optimizer's tuned rate")
    parser.add_argument("--fused", action="store_true", help="the fused GPU step of Shampoo, SOAP and Muon")
    parser.add_argument("--device", default=get_default_device().type)
    parser.add_argument("--data", type=Path, help="a text file (default: Python's standard library)")
    parser.add_argument("--plot", type=Path, help="where to save a plot of the losses")
    parser.add_argument("--parallel", choices=("ddp", "fsdp"), help="under torchrun")
    parser.add_argument(
        "--checkpoint", type=Path, help="a directory to resume from, and to save to at each evaluation"
    )
    parser.add_argument("--stop-after", type=int, metavar="STEP", help="end early, to resume later")
    args = parser.parse_args()
    if bool(args.parallel) != torch.distributed.is_torchelastic_launched():
        parser.error("--parallel and torchrun go together")
    if args.parallel and int(os.environ["WORLD_SIZE"]) > BATCH:
        parser.error(f"a batch has rows for {BATCH} ranks at most")
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error(f"--device {args.device}: torch finds no CUDA device")
    device = parallel.start(torch.device(args.device)) if args.parallel else torch.device(args.device)
    is_first_rank = not args.parallel or torch.distributed.get_rank() == 0
    try:
        text = Text.read(args.data, device)
    except (OSError, ValueError, RuntimeError) as error:
        parser.error(str(error))
    with contextlib.redirect_stdout(sys.stdout if is_first_rank else None):
        curves = {name: run(name, text, args, is_first_rank) for name in args.optimizer}
    if args.plot and is_first_rank:
        plot(curves, args.plot)
    if args.parallel:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
