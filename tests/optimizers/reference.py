"""The formulas of docs/optimizers.md in plain float64, one block at a time."""

import itertools
import math

import torch

import optim


class Reference:
    """Takes a group's options from an optimizer, and nothing else."""

    def __init__(self, params, options):
        self.options = {name: value for name, value in options.items() if name != "params"}
        self.ranks = [param.ndim for param in params]
        self.weights = [
            view_as_real(param).double().clone(memory_format=torch.contiguous_format) for param in params
        ]
        self.blocks = {}
        self.t = 0

    def step(self, grads):
        if all(grad is None for grad in grads):
            return
        self.t += 1
        start, period = self.options["start_preconditioning_step"], self.options["precondition_frequency"]
        refresh = self.t == start or (self.t > start and self.t % period == 0)
        for index, (weight, grad) in enumerate(zip(self.weights, grads, strict=True)):
            if weight.numel() == 0:
                continue
            is_matrix = self.ranks[index] >= 2 and self.options["precondition"]
            limit = self.options["max_preconditioner_dim"] if is_matrix else weight.numel()
            matrix = weight.view(len(weight) if is_matrix else 1, -1)
            limits = [limit, limit]
            if is_matrix and getattr(self.options["preconditioner_config"], "sides", None) == "auto":
                other_sizes = [size // math.ceil(size / limit) for size in reversed(matrix.shape)]
                limits = [min(limit, 4 * size) if size >= 4 else limit for size in other_sizes]
            splits = (
                torch.arange(size).tensor_split(math.ceil(size / limit))
                for size, limit in zip(matrix.shape, limits, strict=True)
            )
            for rows, columns in itertools.product(*splits):
                rect = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
                key = index, int(rows[0]), int(columns[0])
                block = self.blocks.setdefault(key, Block(self.options, matrix[rect], is_matrix))
                block.step(
                    None if grad is None else view_as_real(grad).double().reshape(matrix.shape)[rect], refresh
                )


def view_as_real(tensor):
    tensor = tensor.detach()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def update_ema(old, new, beta):
    return old + new if beta == 1 else beta * old + (1 - beta) * new


def correct_bias(value, beta, t):
    return value if beta == 1 else value / (1 - beta**t)


class Block:
    def __init__(self, options, weight, is_matrix):
        self.options, self.weight, self.is_matrix = options, weight, is_matrix
        self.config = options["preconditioner_config"]
        self.is_soap = isinstance(self.config, optim.EigenvalueCorrectedShampooPreconditionerConfig)
        self.is_muon = isinstance(self.config, optim.MuonPreconditionerConfig)
        smaller = [1] if weight.shape[0] > weight.shape[1] else [0]
        sides = {"both": [0, 1], "left": [0], "right": [1], "smaller": smaller}
        sides["auto"] = smaller if max(weight.shape) > 4 * min(weight.shape) else [0, 1]
        self.sides = sides[self.config.sides] if is_matrix and not self.is_muon else []
        self.M = self.V = self.S = self.t = 0
        self.factors = [0, 0]
        self.P = [torch.eye(size, dtype=torch.float64) for size in weight.shape]
        self.ready = False

    def step(self, G, refresh):
        options, (_, b2) = self.options, self.options["betas"]
        if G is not None:
            self.t += 1
            G = -G if options["maximize"] else G
            if not options["decoupled_weight_decay"]:
                G = G + options["weight_decay"] * self.weight
            if getattr(self.config, "factor_update", None) == "kl":
                roots = [self.whiten(G, self.P[1]), self.whiten(G.T, self.P[0])]
            else:
                roots = G, G.T
            for side in self.sides:
                self.factors[side] = update_ema(self.factors[side], roots[side] @ roots[side].T, b2)
        if refresh and self.t:
            for side in self.sides:
                self.refresh(side)
        if G is not None:
            D = self.compute_direction(G)
            if options["decoupled_weight_decay"]:
                self.weight *= 1 - options["lr"] * options["weight_decay"]
            self.weight -= options["lr"] * D

    def whiten(self, G, P):
        (m, n), X = G.shape, G @ P
        if len(self.sides) < 2:
            return G / n**0.5
        return X / X.norm() * (G.norm() * (m / n) ** 0.5) ** 0.5 if X.any() else X

    def refresh(self, side):
        factor = correct_bias(self.factors[side], self.options["betas"][1], self.t)
        if not factor.any():
            return
        self.ready = True
        shift = self.options["eps"] + self.config.damping * factor.norm()
        values, vectors = torch.linalg.eigh(factor)
        if self.is_soap:
            old = self.P[side]
            if self.config.solver != "eigh":
                ordered = old[:, (old.T @ factor @ old).diag().argsort(descending=True, stable=True)]
                vectors = torch.linalg.qr(factor @ ordered + shift * ordered).Q
            self.P[side] = vectors
            T2, S = (old.T @ vectors) ** 2, self.S + torch.zeros_like(self.weight)
            self.S = S @ T2 if side else T2.T @ S
        else:
            powers = (values.clamp(min=0) + shift) ** -self.config.exponent
            if self.config.pseudo_inverse:
                powers[values < 1e-12 * values.max()] = 0
            self.P[side] = vectors * powers @ vectors.T

    def compute_direction(self, G):
        options, (b1, b2), (PL, PR) = self.options, self.options["betas"], self.P
        is_adamw = not options["precondition"]
        self.M = update_ema(self.M, G, b1)
        M = correct_bias(self.M, b1, self.t)
        if options["nesterov"] and not is_adamw:
            M = correct_bias(update_ema(self.M, G, b1), b1, self.t + 1)
        grafting = options["grafting"]
        if is_adamw or (not self.is_matrix and grafting in (None, "rms")):
            grafting = "adam"
        A = 0.2 * M / (M.square().mean().sqrt() + 1e-8) if grafting == "rms" else M
        if grafting in ("adam", "adagrad"):
            beta = b2 if grafting == "adam" else 1
            self.V = update_ema(self.V, G**2, beta)
            A = M / (correct_bias(self.V, beta, self.t).sqrt() + (options["eps"] if is_adamw else 1e-8))
        if not self.is_matrix:
            return A
        if self.is_muon:
            raw = update_ema(self.M, G, b1) if options["nesterov"] else self.M
            U, values, Vh = torch.linalg.svd(raw / max(raw.norm(), options["eps"]), full_matrices=False)
            for _ in range(self.config.newton_schulz_steps):
                values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
            D = U * values @ Vh * max(1, M.shape[0] / M.shape[1]) ** 0.5
        elif self.is_soap:
            self.S = update_ema(self.S, (PL.T @ G @ PR) ** 2, b2)
            quotient = PL.T @ M @ PR / (correct_bias(self.S, b2, self.t).sqrt() + options["eps"])
            limit = 2 * (1 if b2 == 1 else sum(b2**k for k in range(self.t))) ** 0.5
            D = PL @ quotient.clamp(-limit, limit) @ PR.T
        else:
            D = PL @ M @ PR
        if not (self.ready or self.is_muon or grafting == "rms" or (self.is_soap and not grafting)):
            return A
        return D * A.norm() / D.norm() if grafting and D.any() else D
