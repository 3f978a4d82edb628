"""The paper's small network, as a scikit-learn classifier."""

import copy

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import train_test_split
from torch import nn


class Network(ClassifierMixin, BaseEstimator):
    """100 ReLU units, trained by full-batch Adam with early stopping on validation accuracy."""

    def __init__(self, weight_decay=0.0, n_iter_no_change=40, random_state=None):
        self.weight_decay = weight_decay
        self.n_iter_no_change = n_iter_no_change
        self.random_state = random_state

    def fit(self, x, y):
        self.classes_ = np.unique(y)
        # The validation split is fixed, so that the seed affects only the initialization.
        splits = train_test_split(x.astype(np.float32), y, test_size=0.3, random_state=42)
        x, x_validation, y, y_validation = map(torch.from_numpy, splits)
        if self.random_state is not None:
            torch.manual_seed(self.random_state)
        layers = nn.Sequential(
            nn.Linear(x.shape[1], 100), nn.ReLU(), nn.Linear(100, len(self.classes_))
        )
        optimizer = torch.optim.Adam(
            layers.parameters(), 0.01, weight_decay=self.weight_decay, fused=True
        )
        best_correct_count, stale_epoch_count = -1, 0
        while stale_epoch_count < self.n_iter_no_change:
            optimizer.zero_grad()
            nn.functional.cross_entropy(layers(x), y).backward()
            optimizer.step()
            stale_epoch_count += 1
            with torch.no_grad():
                correct_count = int((layers(x_validation).argmax(1) == y_validation).sum())
            if correct_count > best_correct_count:
                best_correct_count, stale_epoch_count = correct_count, 0
                self.layers_ = copy.deepcopy(layers)
        return self

    @torch.no_grad()
    def decision_function(self, x, dropout=0.0):
        hidden = self.layers_[:2](torch.tensor(x, dtype=torch.float32))
        return self.layers_[2](nn.functional.dropout(hidden, dropout)).numpy()

    def predict(self, x):
        return self.decision_function(x).argmax(1)
