"""The two balancing forms in one process, as hooks on transformers' routers. It uses nothing of Meshwright."""

import torch


class Balancer:
    """Routers without a bias of their own choose again here, with ties going to the lower expert."""

    def __init__(self, model, balance="none", balance_weight=0.0):
        self.form, self.weight = balance, balance_weight
        self.routers = [each for each in model.modules() if type(each).__name__.endswith("Router")]
        self.biases = [getattr(each, "e_score_correction_bias", torch.zeros(len(each.weight))) for each in self.routers]
        self.loads, self.losses, self._seen, self._counts = [], [], [], None
        for router in self.routers:
            router.register_forward_hook(self._route)

    def _route(self, router, _, result):
        (logits, weights, chosen), row = result, self.routers.index(router)
        if hasattr(router, "e_score_correction_bias"):
            scores = logits.sigmoid() / logits.sigmoid().sum(1, keepdim=True)
        else:
            scores = logits.softmax(1)
            ranked = (scores + self.biases[row] if self.form == "bias" else logits).tolist()
            order = [sorted(range(len(each)), key=lambda expert, each=each: -each[expert]) for each in ranked]
            chosen = torch.tensor(order)[:, : chosen.shape[1]]
            weights = scores.gather(1, chosen)
            weights = weights / weights.sum(1, keepdim=True) if getattr(router, "norm_topk_prob", True) else weights
        self._seen.append((row, scores, chosen))
        return logits, weights, chosen

    def summed_loss(self, labels):
        """For the forward pass just made: each sequence's loss times its counted tokens, as a mean over the layers."""
        if self._counts is None:
            self._counts, self._loss = [[0] * len(bias) for bias in self.biases], 0.0
        total = torch.zeros(())
        for row, scores, chosen in self._seen:
            for expert in chosen.flatten().tolist():
                self._counts[row][expert] += 1
            for own, picks, counted in zip(
                scores.chunk(len(labels)), chosen.chunk(len(labels)), labels != -100, strict=True
            ):
                if tokens := int(counted.sum()):
                    fractions = picks[counted].flatten().bincount(minlength=own.shape[1]) / tokens
                    total = total + tokens * own.shape[1] * (fractions * own[counted].mean(0)).sum() / len(self.routers)
        self._seen, self._loss = [], self._loss + total.item()
        return total * self.weight * (self.form == "sequence")

    def end_step(self, counted):
        self.loads.append(self._counts)
        self.losses.append(self._loss / int(counted))
        for bias, counts in zip(self.biases, self._counts, strict=True) if self.form == "bias" else ():
            mean = sum(counts) / len(counts)
            bias += self.weight * torch.tensor([float(count < mean) - float(count > mean) for count in counts])
        self._counts = None
